"""A state dict of version 1, as `torch.save` wrote it after 5 steps of `Loop`."""

from pathlib import Path

import pytest
import torch

from tests.hook.loops import Loop

SAMPLE = Path(__file__).parent / "samples" / "state-dict-v1.pt"


@pytest.mark.filterwarnings("ignore:The BEMA state of step 5")  # another CPU may round otherwise
def test_the_average_goes_on():
    loop = Loop().train(5).attach()
    loop.bema.load_state_dict(torch.load(SAMPLE))
    loop.train(3).assert_averaged()
