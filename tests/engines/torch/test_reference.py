"""`copy_to`, between layouts."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from scale_bema.checkpoint import tensor_file
from scale_bema.errors import InputError
from tests import oracle
from tests.contract.suite import CONFIG, SETTINGS, arrays, assert_close, assert_same, train
from tests.engines.torch.jobs import FSDP, PRELOAD, Odd, Plain, SplitDDP, Vision
from tests.ranks import run_ranks


class WeightTraffic(TorchDispatchMode):
    """Records the size of each block of weights that is summed across ranks."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(t.__name__ == "DTensor" for t in types):
            return NotImplemented
        if "allreduce" in func.__name__:
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self.sizes += [t.nbytes for t in tensors if t.dtype is torch.int64]
        return func(*args, **(kwargs or {}))


def copy_between(build, build_reference):
    """Returns the sizes of the blocks that travelled."""
    job, reference = build(), build_reference()
    bema = job.attach(CONFIG)
    trajectory = train(job, range(4))
    reference.evaluate()  # leaves gathered weights behind under FSDP2
    with WeightTraffic() as traffic:
        bema.copy_to(reference.model)
    assert_close(arrays(reference.masters()), oracle.average(trajectory, **SETTINGS))
    assert_same(arrays(job.masters()), trajectory[-1])
    job.data_rank = reference.data_rank = 0
    with bema.swapped():
        assert reference.evaluate() == pytest.approx(job.evaluate(), rel=1e-6)
    return traffic.sizes


def in_small_blocks(*builds):
    tensor_file.BLOCK_BYTES = 64
    return copy_between(*builds)


def test_copies_weights_and_statistics():
    assert not copy_between(partial(Plain, Vision), partial(Plain, Vision))


@pytest.mark.slow
def test_nothing_travels_between_equal_layouts():
    assert run_ranks(3, in_small_blocks, FSDP, FSDP, preload=PRELOAD) == [[], [], []]


@pytest.mark.slow
@pytest.mark.parametrize("builds", [(FSDP, Plain), (SplitDDP, partial(FSDP, tensor=2))])
def test_other_layouts_are_filled_a_block_at_a_time(builds):
    for sizes in run_ranks(2, in_small_blocks, *builds, preload=PRELOAD):
        assert 0 < max(sizes) <= 64


def extended():
    model = Odd()
    model.extra = nn.Linear(1, 1)
    return model


def shortened():
    model = Odd()
    del model.gate
    return model


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda job: job.model, "shares embed.weight"),
        (lambda job: Odd(hidden=4), r"block.up.weight has shape \(4, 7\)"),
        (lambda job: extended(), "has extra.weight, which the trained model lacks"),
        (lambda job: shortened(), "lacks gate.weight"),
        (lambda job: None, "not a NoneType"),
    ],
)
def test_a_reference_that_does_not_fit_is_left_alone(reference, message):
    job = Plain()
    bema = job.attach(CONFIG)
    train(job, range(3))
    model = reference(job)
    before = arrays((model or job.model).state_dict())
    with pytest.raises(InputError, match=message):
        bema.copy_to(model)
    assert_same(arrays((model or job.model).state_dict()), before)
