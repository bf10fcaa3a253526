"""The trainer's saves in the background, and on file systems that misbehave."""

import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

from tests.checkpoint import faults
from tests.engines.deepspeed.launch import on_ranks
from tests.train import runs
from tests.train.runs import BEMA, assert_same_run, saved_steps

pytestmark = pytest.mark.slow


def checkpoint_files(folder):
    found = filter(os.path.isfile, (folder / "checkpoints").rglob("*"))
    return {path.relative_to(folder): path.read_bytes() for path in found}


def launch_with(argv, actions):
    """`actions` maps a step to what happens just before it. Writes wait for "release"."""
    from scale_bema.train import loop

    released, step_seed = faults.held_writes(pytest.MonkeyPatch()), loop.step_seed

    def acting(seed, step):
        if actions.get(step) == "release":
            assert "step-00000003" not in saved_steps(argv[argv.index("--output_dir") + 1])
            released.set()
        elif actions.get(step) == "stop":
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Timer(0.5, released.set).start()
        elif actions.get(step) == "fail":
            if dist.get_rank() == 1:
                pytest.MonkeyPatch().setattr(os, "fsync", lambda _: os.close(-1))
            released.set()
            while any(thread.name == "scale_bema save" for thread in threading.enumerate()):
                time.sleep(0.01)
        return step_seed(seed, step)

    loop.step_seed = acting
    return runs.launch(argv)


def test_a_late_write_holds_what_a_blocking_one_does(inputs, tmp_path):
    more = [*BEMA, "--save_every", 3, "--lr_decay_style", "cosine"]
    runs.run(2, runs.flags(inputs, tmp_path / "blocking", *more, "--async_save", "false"))
    argv = runs.flags(inputs, tmp_path / "background", *more)
    assert all(isinstance(r, dict) for r in on_ranks(2, launch_with, argv, {6: "release"}))
    assert saved_steps(tmp_path / "background") == ["step-00000003", "step-00000006"]
    assert checkpoint_files(tmp_path / "background") == checkpoint_files(tmp_path / "blocking")


def test_a_stop_waits_for_the_write(inputs, whole, tmp_path):
    argv = runs.flags(inputs, tmp_path, *BEMA, "--save_every", 2)
    assert on_ranks(2, launch_with, argv, {3: "stop"}) == [None, None]
    assert saved_steps(tmp_path) == ["step-00000002", "step-00000003"]
    runs.run(2, argv)
    assert_same_run(tmp_path, whole)


def test_a_failed_write_ends_all_ranks_at_the_next_step(inputs, tmp_path):
    argv = runs.flags(inputs, tmp_path, *BEMA, "--save_every", 3)
    errors = on_ranks(2, launch_with, argv, {4: "fail"})
    assert str(errors[0]) == str(errors[1]) and "failed on rank 1" in str(errors[0])
    assert max(runs.curve(tmp_path, "train/loss")) == 3 and not saved_steps(tmp_path)


def launch_on(argv, file_system):
    file_system(pytest.MonkeyPatch())
    return runs.launch(argv)


def test_a_bucket_mount_is_refused_before_the_first_step(inputs, tmp_path):
    errors = on_ranks(2, launch_on, runs.flags(inputs, tmp_path), faults.without_folder_renames)
    assert all("cannot rename a folder" in str(error) for error in errors)
    assert not [*tmp_path.iterdir()]


def test_a_checkpoint_that_cannot_be_deleted_is_a_warning(inputs, whole, tmp_path, capsys):
    argv = runs.flags(inputs, tmp_path, *BEMA, "--save_every", 1, "--exit_after_steps", 4)
    for _ in range(2):
        on_ranks(2, launch_on, argv, faults.without_deletes)
        assert "could not be deleted" in capsys.readouterr().out
    assert_same_run(tmp_path, whole)
    assert [name for name in saved_steps(tmp_path) if name[0] != "."] == [
        "step-00000005",
        "step-00000006",
    ]
