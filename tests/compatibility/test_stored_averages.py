"""The same average in each version of the store, written by 3 ZeRO-3 ranks."""

import itertools
import json

import numpy as np
import pytest
import torch

from scale_bema.checkpoint.store import Store
from scale_bema.hook.saved_state import KIND
from scale_bema.sharding.shard import Shard
from tests import SAMPLES, oracle
from tests.averaging.scripted import read, scripted

TRAJECTORY = json.loads((SAMPLES / "average-v1-trajectory.json").read_text())

pytestmark = pytest.mark.parametrize("sample", ["average-v1", "average-v2"])


@pytest.mark.parametrize("method", ["auto", "bema"])
def test_it_loads(sample, method):
    model, _, bema = scripted(*TRAJECTORY[-1].values(), update_freq=2, method=method)
    bema.load(SAMPLES / sample)
    expected = oracle.average(TRAJECTORY, update_freq=2)
    for actual, values in zip(read(model, bema, "standard"), expected.values(), strict=True):
        np.testing.assert_allclose(actual, values, rtol=0, atol=1e-6)


def test_every_box_that_a_layout_could_ask_for_is_right(sample):
    theta0 = torch.tensor(TRAJECTORY[0]["0"])
    runs = (itertools.combinations(range(length + 1), 2) for length in theta0.shape)
    for (top, bottom), (left, right) in itertools.product(*runs):
        box = Shard("0", (4, 5), (top, left), (bottom - top, right - left))
        (piece,) = Store(SAMPLES / sample, KIND).pieces("theta0", box)
        assert torch.equal(piece.read((slice(None),) * 2), theta0[top:bottom, left:right])
