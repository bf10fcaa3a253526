"""A state dict of version 1, as `torch.save` wrote it after 5 steps of `Loop`."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from scale_bema import BEMAConfig
from tests import oracle
from tests.contract.suite import assert_close
from tests.hook.loops import SETTINGS, Loop

SAMPLE = Path(__file__).parent / "samples" / "state-dict-v1.pt"


@pytest.mark.filterwarnings("ignore:The BEMA state of step 5")  # another CPU may round otherwise
def test_the_average_goes_on():
    loop = Loop().train(5).attach()
    loop.bema.load_state_dict(torch.load(SAMPLE))
    loop.train(3).assert_averaged()


@pytest.mark.filterwarnings("ignore:The BEMA state of step 5", "ignore:torch.distributed is")
def test_it_loads_through_dcp_under_the_default_method(tmp_path):
    dcp.save({"bema": torch.load(SAMPLE)}, checkpoint_id=tmp_path)
    loop = Loop().train(5).attach(BEMAConfig(update_freq=2, lag=3))
    dcp.load({"bema": loop.bema}, checkpoint_id=tmp_path)
    with pytest.warns(UserWarning, match="has no power average"), loop.bema.swapped():
        assert_close(loop.weights(), loop.trajectory[-1])
    past = loop.train(3).trajectory
    expected = {"standard": oracle.average(past, **SETTINGS), "bema": oracle.power(past[5:], 17)}
    for weights, values in expected.items():
        with loop.bema.swapped(weights):
            assert_close(loop.weights(), values)
