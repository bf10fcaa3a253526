"""Jobs in which only some ranks train."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from scale_bema import InputError
from tests import oracle
from tests.contract.suite import CONFIG, SETTINGS, arrays, assert_close, exported, train
from tests.engines.torch.jobs import PRELOAD, Odd, Plain, SplitDDP
from tests.ranks import run_ranks


class GroupFSDP(Plain):
    def wrap(self, model, process_group):
        self.data_rank = dist.get_rank()
        return fully_shard(model, mesh=DeviceMesh.from_group(process_group, "cpu"))


def use_everything(job, group, folder):
    bema = job.attach(CONFIG, process_group=group)
    expected = oracle.average(train(job, range(5)), **SETTINGS)
    bema.save(folder / "state")
    bema.save(folder / "state", blocking=False)
    bema.load(folder / "state")
    dcp.save({"bema": bema}, checkpoint_id=folder / "dcp", process_group=group)
    dcp.load({"bema": bema}, checkpoint_id=folder / "dcp", process_group=group)
    with pytest.raises(KeyError), bema.swapped():
        assert_close(arrays(job.working()), expected)
        raise KeyError
    bema.export(folder / "export")
    assert_close(arrays(exported(folder / "export")), expected)
    reference = Odd()
    bema.copy_to(reference)
    assert_close(arrays(reference.state_dict()), expected)
    assert bema.tune(job.evaluate, probes=1).trials


def two_teams(folder):
    """Rank 0 trains a model of its own, and a call on the default group would hang."""
    alone, pair = dist.new_group([0]), dist.new_group([1, 2])
    dist.new_group([1])  # the pair's ranks are then in different numbers of groups
    if dist.get_rank() == 0:
        with pytest.raises(InputError, match="not in `process_group`"):
            Plain().attach(CONFIG, process_group=pair)
        use_everything(Plain(), alone, folder / "alone")
    else:
        for build in (SplitDDP, GroupFSDP):
            use_everything(build(process_group=pair), pair, folder / build.__name__)
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item()


@pytest.mark.slow
def test_no_call_touches_the_other_ranks(tmp_path):
    assert run_ranks(3, two_teams, tmp_path, preload=PRELOAD) == [3, 3, 3]


def test_a_list_of_ranks_is_refused():
    with pytest.raises(InputError, match="ProcessGroup, not a list"):
        Plain().attach(CONFIG, process_group=[0])
