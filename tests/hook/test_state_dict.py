"""`state_dict` under torch's checkpointing. The contract suite reshards it under each engine."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from scale_bema import BEMAConfig, CheckpointError, UsageError
from tests import oracle
from tests.contract.suite import CONFIG, SETTINGS, arrays, assert_close, train
from tests.engines.torch.jobs import FSDP, PRELOAD, Plain, whole
from tests.hook.loops import Loop
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_a_kept_view_is_refused_and_a_copy_is_taken():
    loop = Loop().attach().train(4)
    view, kept = loop.bema.state_dict(), copy.deepcopy(loop.bema.state_dict())
    weights = copy.deepcopy(loop.model.state_dict())
    loop.train(3)
    with pytest.raises(CheckpointError, match="deepcopy"):
        loop.bema.load_state_dict(view)
    loop.assert_averaged()
    loop.model.load_state_dict(weights)
    loop.bema.load_state_dict(kept)
    del loop.trajectory[5:]
    loop.train(2).assert_averaged()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.clear(), "takes what"),
        (lambda state: state.update(version=2), "version 2"),
        (lambda state: state.update(meta="{"), "JSON"),
        (lambda state: state["tensors"]["ema"].pop("2.bias"), "no 2.bias"),
        (lambda state: state["tensors"].pop("ema"), "no 0.weight"),
        (lambda state: state["tensors"]["ema"].update(x=torch.ones(1)), "it has x"),
        (lambda state: state["tensors"]["ema"].update({"2.bias": torch.ones(2)}), r"shape \(2,\)"),
    ],
)
def test_a_bad_state_dict_changes_nothing(change, message):
    state = Loop(seed=1).attach().train(2).bema.state_dict()
    change(state)
    loop = Loop().attach().train(3)
    with pytest.raises(CheckpointError, match=message):
        loop.bema.load_state_dict(state)
    loop.assert_averaged()


def test_other_settings_are_refused_after_dcp_has_read_in_place(tmp_path):
    dcp.save({"bema": Loop().attach(BEMAConfig(1)).train(2).bema}, checkpoint_id=tmp_path)
    loop = Loop().attach().train(3)
    with pytest.raises(CheckpointError, match=r"update_freq was 1.*starts again"):
        dcp.load({"bema": loop.bema}, checkpoint_id=tmp_path)
    assert (loop.bema.step, loop.bema.progress.origin) == (3, None)


def test_it_is_not_loaded_inside_a_swap():
    bema = Loop().attach().train(3).bema
    with bema.swapped(), pytest.raises(UsageError, match="load_state_dict"):
        bema.load_state_dict(bema.state_dict())


def save_in_every_way(folder):
    job = FSDP()
    bema = job.attach(CONFIG)
    assert bema.sharded
    expected = oracle.average(train(job, range(3)), "ema", **SETTINGS)
    torch.save(bema.state_dict(), folder / f"rank{dist.get_rank()}.pt")
    kept, weights = copy.deepcopy((bema.state_dict(), job.model.state_dict()))
    dcp.async_save({"bema": bema}, checkpoint_id=folder / "default").result()
    writer = dcp.FileSystemWriter(folder / "writer")  # stages in another way
    dcp.async_save({"bema": bema}, storage_writer=writer).result()
    train(job, range(3, 5))

    for source in (0, 1):
        with pytest.raises(CheckpointError, match="only another rank's part"):
            bema.load_state_dict(torch.load(folder / f"rank{source}.pt"))
    assert bema.step == 5
    for state in (torch.load(folder / f"rank{dist.get_rank()}.pt"), kept):
        bema.load_state_dict(state)
        job.model.load_state_dict(weights)
        with bema.swapped("ema"):
            assert_close(arrays(job.working()), expected)
        train(job, range(3, 5))
    return expected, {name: whole(tensor) for name, tensor in weights.items()}


@pytest.mark.slow
def test_a_sharded_state_dict(tmp_path):
    (expected, weights), _ = run_ranks(2, save_in_every_way, tmp_path, preload=PRELOAD)
    job = Plain()
    job.model.load_state_dict(weights)
    bema = job.attach(CONFIG)
    assert not bema.sharded
    with pytest.raises(CheckpointError, match="only another rank's part"):
        bema.load_state_dict(torch.load(tmp_path / "rank0.pt"))
    for name in ("default", "writer"):
        dcp_to_torch_save(tmp_path / name, tmp_path / "whole.pt")
        bema.load_state_dict(torch.load(tmp_path / "whole.pt")["bema"])
        with bema.swapped("ema"):
            assert_close(arrays(job.working()), expected)


def test_dcp_restores_the_power_average_of_the_default_method(tmp_path):
    before, loop = Loop().attach(BEMAConfig(gamma=1)).train(4), Loop().train(4)
    dcp.save({"bema": before.bema}, checkpoint_id=tmp_path)
    dcp.load({"bema": loop.attach(BEMAConfig(gamma=1)).bema}, checkpoint_id=tmp_path)
    with loop.train(2).bema.swapped():
        assert_close(loop.weights(), oracle.power(loop.trajectory, 1))
