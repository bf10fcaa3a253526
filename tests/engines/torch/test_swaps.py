"""What happens inside a swap stays there, whatever state the engine is in when it starts."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from tests.contract.suite import CONFIG, arrays, assert_same, train
from tests.engines.torch.jobs import DDP, FSDP, PRELOAD, Plain, Vision
from tests.engines.torch.test_contract import MIXED
from tests.ranks import run_ranks


def backward(job, index, *, sync):
    if isinstance(job, FSDP):
        job.model.set_requires_gradient_sync(sync or job.reduces_in_shard_group)
        job.model.set_requires_all_reduce(sync)
    with job.model.no_sync() if isinstance(job, DDP) and not sync else nullcontext():
        job.loss(index).backward()


def assert_no_trace(accumulate, build, hybrid=False):
    """`accumulate` makes the gradients of one step: once without swaps, and once with them."""
    results = []
    for with_swaps in (False, True):
        job = build()
        job.reduces_in_shard_group = hybrid
        bema = job.attach(CONFIG)
        train(job, range(3))
        accumulate(job, bema if with_swaps else None)
        job.optimizer.step()
        results.append(arrays(job.masters()))
    assert_same(*results)


def around_a_swap(job, bema):
    job.optimizer.zero_grad(set_to_none=False)
    backward(job, 3, sync=False)
    for sync in (True, False) if bema else ():
        with bema.swapped():
            assert all(p.grad is None for p in job.trained.values())
            backward(job, 50, sync=sync)
            assert not sync or all(p.grad is not None for p in job.trained.values())
    backward(job, 4, sync=True)


def test_gradients_from_inside_a_swap_are_dropped():
    assert_no_trace(around_a_swap, partial(Plain, Vision))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world_size", "build", "hybrid"),
    [
        (2, DDP, False),
        (2, partial(DDP, gradient_as_bucket_view=True), False),
        (2, FSDP, False),
        (2, partial(FSDP, mp_policy=MIXED), False),
        (4, partial(FSDP, replicas=2), True),
    ],
)
def test_unreduced_gradients_survive_a_swap(world_size, build, hybrid):
    run_ranks(world_size, assert_no_trace, around_a_swap, build, hybrid, preload=PRELOAD)


def fail(*_):
    raise KeyError


def around_an_error(job, bema):
    job.optimizer.zero_grad()
    backward(job, 3, sync=True)
    backward(job, 4, sync=False)
    if bema:
        failing = job.model.block.down.register_forward_hook(fail)
        with failing, pytest.raises(KeyError), bema.swapped():
            job.evaluate()
    backward(job, 5, sync=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world_size", "build", "hybrid"),
    [(2, partial(FSDP, mp_policy=MIXED), False), (4, partial(FSDP, replicas=2), True)],
)
def test_unreduced_gradients_survive_a_failed_pass_in_a_swap(world_size, build, hybrid):
    run_ranks(world_size, assert_no_trace, around_an_error, build, hybrid, preload=PRELOAD)


def finalized_after_a_swap(job, bema):
    job.optimizer.zero_grad()
    job.model.set_manual_backward_finalization(True)
    backward(job, 3, sync=False)
    if bema:
        with bema.swapped():
            backward(job, 50, sync=True)
            job.model.finalize_backward()
    job.model.set_requires_gradient_sync(True)
    job.model.finalize_backward()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(FSDPModule, "finalize_backward"), reason="needs a newer torch")
def test_a_reduction_that_the_loop_puts_off_survives_a_swap():
    run_ranks(2, assert_no_trace, finalized_after_a_swap, FSDP, preload=PRELOAD)


def disturb_fsdp():
    expected = train(FSDP(), range(6))[-1]
    job = FSDP()
    job.evaluate()  # the root's parameters are now gathered ones, which no optimizer holds
    bema = job.attach(CONFIG)
    train(job, range(3))
    with bema.swapped():
        averaged = job.evaluate()
    live = job.evaluate()
    assert averaged != live

    job.model.reshard()
    job.model.unshard(async_op=True)  # a prefetch of the live weights
    with bema.swapped():
        assert job.evaluate() == averaged
        job.model.block.unshard(async_op=True)
    assert job.evaluate() == live
    job.step(3)

    handle = job.model.block.down.register_forward_hook(fail)
    with pytest.raises(KeyError), bema.swapped():
        job.evaluate()
    handle.remove()
    job.step(4)

    job.optimizer.zero_grad()
    loss = job.loss(5)
    with bema.swapped(), torch.no_grad():  # between a forward pass and its backward pass
        job.loss(50)
    loss.backward()
    job.optimizer.step()
    assert_same(arrays(job.masters()), expected)


@pytest.mark.slow
def test_fsdp_never_keeps_stale_gathered_weights():
    run_ranks(2, disturb_fsdp, preload=PRELOAD)
