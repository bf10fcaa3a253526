"""The state travels with `engine.save_checkpoint` and `engine.load_checkpoint`."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from scale_bema import BEMAConfig
from scale_bema.errors import CheckpointError, UsageError
from tests import oracle
from tests.contract.suite import (
    CONFIG,
    SETTINGS,
    arrays,
    assert_close,
    assert_same,
    exported,
    train,
)
from tests.engines.deepspeed.launch import job, on_ranks

pytestmark = pytest.mark.slow


def resumes_with_the_engine(stage, precision, folder):
    reference = job("EngineJob", stage, precision)
    bema = reference.attach(CONFIG)
    final = train(reference, range(6))[-1]
    bema.export(folder / "whole")

    first = job("EngineJob", stage, precision)
    bema = first.attach(CONFIG)
    train(first, range(4))
    with bema.swapped():
        averaged = arrays(first.working())
        first.engine.save_checkpoint(folder / "saved")
        assert_same(arrays(first.working()), averaged)
        with pytest.raises(UsageError, match="Loading a checkpoint"):
            first.engine.load_checkpoint(folder / "saved")
    assert_same(train(first, range(4, 6))[-1], final)

    second = job("EngineJob", stage, precision)
    bema = second.attach(CONFIG)
    assert second.engine.load_checkpoint(folder / "nothing") == (None, None)
    second.engine.load_checkpoint(folder / "saved")
    assert bema.step == 4
    assert_same(train(second, range(4, 6))[-1], final)
    bema.export(folder / "resumed")
    assert_same(arrays(exported(folder / "resumed")), arrays(exported(folder / "whole")))


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), (2, "bf16"), (3, "fp32")])
def test_engine_checkpoints_carry_the_average_even_from_a_swap(stage, precision, tmp_path):
    on_ranks(2, resumes_with_the_engine, stage, precision, tmp_path)


def starts_at_a_checkpoint_without_state(folder):
    first = job("EngineJob", 3)
    train(first, range(3))
    first.engine.save_checkpoint(folder, tag="plain")
    second = job("EngineJob", 3)
    bema = second.attach(BEMAConfig(update_freq=2, method="bema"))
    second.engine.load_checkpoint(folder)
    with pytest.raises(CheckpointError, match=r"step 3 has no BEMA state.*restart"), bema.swapped():
        pass
    bema.restart()
    trajectory = train(second, range(3, 7))
    expected = oracle.average([trajectory[0]] * 3 + trajectory, update_freq=2, update_after=3)
    with bema.swapped():
        assert_close(arrays(second.working()), expected)
    with pytest.warns(UserWarning, match="starts again at step 7, because the load brought no"):
        second.engine.load_checkpoint(folder, load_module_only=True)


def test_a_checkpoint_without_state_stops_the_job_until_a_restart(tmp_path):
    on_ranks(2, starts_at_a_checkpoint_without_state, tmp_path)


def damage_changes_nothing(folder):
    run = job("EngineJob", 3)
    bema = run.attach(CONFIG)
    train(run, range(3))
    run.engine.save_checkpoint(folder)
    live = train(run, range(3, 5))[-1]
    bema.export(folder / "before")
    if dist.get_rank() == 0:
        os.truncate(folder / "global_step3/bema/rank-00001.safetensors", 100)
    dist.barrier()
    with pytest.raises(CheckpointError, match=r"rank-00001.safetensors is truncated"):
        run.engine.load_checkpoint(folder)
    assert_same(arrays(run.masters()), live)
    bema.export(folder / "after")
    assert_same(arrays(exported(folder / "after")), arrays(exported(folder / "before")))


def test_one_damaged_shard_stops_the_load_on_every_rank(tmp_path):
    on_ranks(2, damage_changes_nothing, tmp_path)


def saves_twice_under_one_tag(folder):
    run = job("EngineJob", 2)
    bema = run.attach(CONFIG)
    train(run, range(3))
    run.engine.save_checkpoint(folder, tag="last")
    bema.export(folder / "three")
    train(run, range(3, 5))
    bema.export(folder / "five")

    def loaded():
        other = job("EngineJob", 2)
        bema = other.attach(CONFIG)
        other.engine.load_checkpoint(folder)
        bema.export(folder / "loaded")
        return arrays(exported(folder / "loaded"))

    def full_disk(*args, **kwargs):
        raise OSError("No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(torch, "save", full_disk)
        run.engine.save_checkpoint(folder, tag="last")
    assert_same(loaded(), arrays(exported(folder / "three")))
    run.engine.save_checkpoint(folder, tag="last")
    assert_same(loaded(), arrays(exported(folder / "five")))
    assert [path.name for path in (folder / "last").glob("*bema*")] == ["bema"]


def test_a_failed_save_under_the_same_tag_keeps_the_earlier_average(tmp_path):
    on_ranks(2, saves_twice_under_one_tag, tmp_path)


def attaches_after_the_load(stage, folder):
    first = job("EngineJob", stage)
    first.attach(CONFIG)
    trajectory = train(first, range(4))
    first.engine.save_checkpoint(folder)

    second = job("EngineJob", stage)
    second.engine.load_checkpoint(folder)
    bema = second.attach(BEMAConfig(method="power"))
    with pytest.raises(CheckpointError, match=r"settings differ.*restart"), bema.swapped():
        pass
    bema.detach()
    bema = second.attach(CONFIG)
    trajectory += train(second, range(4, 6))[1:]
    with bema.swapped():
        assert_close(arrays(second.working()), oracle.average(trajectory, **SETTINGS))

    bema.detach()
    bema = second.attach(CONFIG)  # the saved state is two steps behind now
    with pytest.raises(CheckpointError, match="optimizer was restored"):
        second.step(6)


@pytest.mark.parametrize("stage", [2, 3])
def test_attaching_after_the_load_finds_the_state(stage, tmp_path):
    on_ranks(2, attaches_after_the_load, stage, tmp_path)


@pytest.mark.parametrize("imports", ["deepspeed, scale_bema", "scale_bema, deepspeed"])
def test_loads_are_noted_in_either_order_of_imports(imports):
    code = f"import {imports}; print(deepspeed.DeepSpeedEngine.load_checkpoint.__code__)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "deepspeed_loads.py" in printed
