import pytest
import torch

from scale_bema.averaging.state import NaNCheck
from scale_bema.sharding.shard import Shard

SHARDS = [[Shard("a", (1000,), (0,), (1000,)), Shard("b", (1000,), (0,), (1000,), start=2000)]]


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 3e38])
def test_only_the_weights_count_and_not_the_padding_between_them(junk):
    master = torch.full((4000,), junk)
    master[:1000] = master[2000:3000] = 1
    assert NaNCheck().sample([master], SHARDS, step=1)
    master[2900:3000] = torch.nan
    assert not NaNCheck().sample([master], SHARDS, step=1)
