"""`bema.save(blocking=False)`."""

import copy
import multiprocessing
import resource
import signal
import subprocess
import sys
import threading
from concurrent import futures
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group

from scale_bema import CheckpointError, NonFiniteError
from scale_bema.checkpoint import atomic, saver
from tests import oracle
from tests.checkpoint import faults
from tests.contract.suite import CONFIG, SETTINGS, arrays, assert_close, exported, train
from tests.engines.torch.jobs import FSDP, PRELOAD
from tests.hook.loops import Loop
from tests.ranks import run_ranks


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_writes_the_step_of_the_call_while_training_goes_on(tmp_path, monkeypatch):
    released, loop = faults.held_writes(monkeypatch), Loop().attach()
    for name in ("first", "second"):  # the second reuses the copy's memory
        released.clear()
        assert loop.train(4).bema.save(tmp_path / "expected") is None
        future = loop.bema.save(tmp_path / name, blocking=False)
        loop.train(3)
        assert isinstance(future, futures.Future) and not future.done() and not future.cancel()
        assert not (tmp_path / name).exists()
        released.set()
        assert future.result() is None
        assert files(tmp_path / name) == files(tmp_path / "expected")
    loop.assert_averaged()


def test_the_copy_grows_with_the_state(tmp_path):
    loop = Loop().attach()
    loop.bema.save(tmp_path / "state", blocking=False)  # before the first step it has no average
    loop.train(4).bema.save(tmp_path / "state", blocking=False)
    loop.bema.save(tmp_path / "expected")
    assert files(tmp_path / "state") == files(tmp_path / "expected")


@pytest.mark.parametrize("call", ["save", "load", "detach"])
def test_later_calls_wait_for_the_save_in_flight(call, tmp_path, monkeypatch):
    released, bema = faults.held_writes(monkeypatch), Loop().attach().train(2).bema
    future = bema.save(tmp_path / "state", blocking=False)
    threading.Timer(0.02, released.set).start()
    getattr(bema, call)(*([] if call == "detach" else [tmp_path / "state"]))
    assert future.done() and future.exception() is None


def test_a_failure_is_raised_once_by_the_future_or_the_next_save(tmp_path, caplog):
    bema = Loop().attach().train(2).bema
    (tmp_path / "notes.txt").touch()
    futures.wait([bema.save(tmp_path, blocking=False)])
    assert "A save in the background failed" in caplog.text
    with pytest.raises(CheckpointError, match="holds notes"):
        bema.save(tmp_path / "state")
    with pytest.raises(CheckpointError, match="holds notes"):
        bema.save(tmp_path, blocking=False).result()
    bema.save(tmp_path / "state")
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "state"}


def test_a_diverged_average_does_not_replace_a_good_one(tmp_path):
    bema = Loop().attach().train(2).bema
    bema.save(tmp_path / "state")
    good = files(tmp_path / "state")
    bema.state_dict()["tensors"]["ema"]["0.bias"][3] = torch.nan
    with pytest.raises(NonFiniteError, match=r"0\.bias"):
        bema.save(tmp_path / "state", blocking=False).result()
    assert files(tmp_path / "state") == good


def test_a_relative_path_means_what_it_did_at_the_call(tmp_path, monkeypatch):
    released, bema = faults.held_writes(monkeypatch), Loop().attach().train(2).bema
    monkeypatch.chdir(tmp_path)
    future = bema.save("state", blocking=False)
    monkeypatch.chdir("/")
    released.set()
    future.result()
    bema.load(tmp_path / "state")


def test_a_hook_can_be_copied_during_a_save(tmp_path):
    loop = Loop().attach().train(2)
    loop.bema.save(tmp_path / "one", blocking=False)
    twin = copy.deepcopy(loop)
    twin.bema.save(tmp_path / "two", blocking=False).result()
    loop.bema.detach()
    assert files(tmp_path / "one") == files(tmp_path / "two")


def test_an_old_state_that_cannot_be_deleted_is_a_warning(tmp_path, monkeypatch):
    loop = Loop().attach().train(2)
    faults.without_deletes(monkeypatch)
    with pytest.warns(UserWarning, match="could not be deleted"):
        for _ in range(3):
            loop.train(1).bema.save(tmp_path / "state")
    loop.bema.load(tmp_path / "state")
    assert loop.bema.step == 5


def test_a_bucket_mount_is_named_and_left_empty(tmp_path, monkeypatch):
    faults.without_folder_renames(monkeypatch)
    with pytest.raises(CheckpointError, match="cannot rename a folder"):
        atomic.check_renames(tmp_path / "not/yet/there")
    assert not any(tmp_path.iterdir())


def on_two_ranks(folder):
    patch, job = pytest.MonkeyPatch(), FSDP()
    released, bema = faults.held_writes(patch), job.attach(CONFIG)
    expected = oracle.average(train(job, range(5)), **SETTINGS)

    # Each rank's copy alone would fit, and the two ranks share a host.
    patch.setattr(saver, "available_memory", lambda: 1.7 * bema.state_bytes)
    with pytest.warns(match="has no room") if dist.get_rank() == 0 else nullcontext():
        assert bema.save(folder / "blocked", blocking=False).done()
    patch.setattr(saver, "available_memory", lambda: 1e9)

    future = bema.save(folder / "state", blocking=False)
    job.step(5)  # its collectives would deadlock with a save on the same group
    released.set()
    job.step(6)
    future.result()
    assert files(folder / "state") == files(folder / "blocked")
    again = FSDP()
    resumed = again.attach(CONFIG)
    train(again, range(5))
    resumed.load(folder / "state")
    resumed.export(folder / "export")
    assert_close(arrays(exported(folder / "export")), expected)

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, resource.RLIM_INFINITY))
    bema.save(folder / "state", blocking=False)
    with pytest.raises(CheckpointError, match="on rank 1"):
        bema.save(folder / "next", blocking=False)
    assert files(folder / "state") == files(folder / "blocked")


@pytest.mark.slow
def test_ranks_agree_on_blocking_and_on_failure(tmp_path):
    run_ranks(2, on_two_ranks, tmp_path, preload=PRELOAD)


def destroy_groups_during_a_save(folder):
    job = FSDP()
    released, bema = faults.held_writes(pytest.MonkeyPatch()), job.attach(CONFIG)
    train(job, range(3))
    bema.save(folder / "expected")
    future = bema.save(folder / "state", blocking=False)
    dist.barrier()
    threading.Timer(0.3, released.set).start()
    destroy_process_group()  # imported by name, before the save
    assert future.done()


@pytest.mark.slow
def test_destroying_the_groups_waits_for_the_write(tmp_path):
    run_ranks(2, destroy_groups_during_a_save, tmp_path, preload=PRELOAD)
    assert files(tmp_path / "state") == files(tmp_path / "expected")


def fail_to_save(folder, ask, late):
    """`folder` holds other files. If `late`, the write starts after this function has returned."""
    released, bema = faults.held_writes(pytest.MonkeyPatch()), Loop().attach().train(2).bema
    (folder / "notes.txt").touch()
    if late:
        bema.state_dict()["tensors"]["ema"]["0.bias"][3] = torch.nan
        bema.save(folder / "state", blocking=False)
        threading.Timer(0.3, released.set).start()
        return
    futures.wait([future := bema.save(folder, blocking=False)])
    if ask:
        future.exception()


def statuses_of_children(folder):
    statuses = []
    for start, ask, late in (("fork", 0, 0), ("fork", 0, 1), ("fork", 1, 0), ("spawn", 0, 1)):
        context = multiprocessing.get_context(start)
        process = context.Process(target=fail_to_save, args=(folder, ask, late))
        process.start()
        process.join()
        statuses.append(process.exitcode)
    return statuses


@pytest.mark.slow
def test_a_failure_that_nobody_saw_fails_a_child_process(tmp_path):
    assert run_ranks(1, statuses_of_children, tmp_path, preload=PRELOAD) == [[1, 1, 0, 1]]


@pytest.mark.slow
def test_a_failure_that_nobody_saw_fails_the_program_after_its_clean_up(tmp_path):
    program = (
        "import atexit, pathlib, sys; from tests.checkpoint import test_saver\n"
        "atexit.register(print, 'cleaned up')\n"
        "test_saver.fail_to_save(pathlib.Path(sys.argv[1]), ask=False, late=True)"
    )
    command = [sys.executable, "-c", program, tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert ended.returncode == 1 and ended.stdout == "cleaned up\n"
    assert "A save in the background failed: 0.bias" in ended.stderr


@pytest.mark.slow
def test_the_end_of_the_program_waits_for_the_write(tmp_path):
    program = (
        "import sys, threading, pytest; from tests.checkpoint import faults, test_saver\n"
        "released = faults.held_writes(pytest.MonkeyPatch())\n"
        "test_saver.Loop().attach().train(3).bema.save(sys.argv[1], blocking=False)\n"
        "timer = threading.Timer(0.3, released.set); timer.daemon = True; timer.start()"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "state"], check=True, timeout=170)
    bema = Loop().attach().bema
    bema.load(tmp_path / "state")
    assert bema.step == 3


GB = 10**9
VERSION_1 = {"memory.limit_in_bytes": 8 * GB, "memory.usage_in_bytes": 7 * GB}


@pytest.mark.parametrize(
    ("membership", "job", "contents", "expected"),
    [
        ("0::/job/task", "job", {"memory.max": "max"}, 1024 * 50_000_000),
        ("0::/job/task", "job", {"memory.max": 8 * GB, "memory.current": 7 * GB}, 4 * GB),
        ("0::/", "", {"memory.max": 9 * GB, "memory.current": 7 * GB}, 5 * GB),
        ("5:cpu:/job\n4:memory:/job/task", "memory/job", VERSION_1, 6 * GB),
    ],
)
def test_a_cgroup_limits_the_room(membership, job, contents, expected, tmp_path, monkeypatch):
    stat = f"anon 5\nactive_file {GB}\ninactive_file {2 * GB}\ntotal_inactive_file {5 * GB}"
    (tmp_path / job).mkdir(parents=True, exist_ok=True)
    for name, value in (contents | {"memory.stat": stat}).items():
        (tmp_path / job / name).write_text(f"{value}\n")
    (tmp_path / "meminfo").write_text("MemFree:    1 kB\nMemAvailable:   50000000 kB\n")
    (tmp_path / "cgroup").write_text(membership)
    for name, path in {"MEMINFO": "meminfo", "MEMBERSHIP": "cgroup", "CGROUPS": ""}.items():
        monkeypatch.setattr(saver, name, tmp_path / path)
    assert saver.available_memory() == expected
