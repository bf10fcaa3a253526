"""Reads while the model is offloaded, as between the steps of an RL loop."""

import contextlib
import copy

import pytest
import torch

from scale_bema import BEMAConfig, UsageError
from tests import oracle
from tests.contract import suite
from tests.contract.suite import arrays, assert_close, assert_same, exported
from tests.engines.megatron.jobs import Setup
from tests.engines.megatron.launch import launch

pytestmark = pytest.mark.slow

EVERY_STEP = BEMAConfig(update_freq=1, method="bema")
BF16 = {"distributed": True, "dtype": torch.bfloat16}
ROUTER_BIAS = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}


@contextlib.contextmanager
def parameters(job):
    buffers = job.chunks[0].buffers + job.chunks[0].expert_parallel_buffers
    for buffer in buffers:
        buffer.param_data_cpu = buffer.param_data.cpu().clone()  # on a CPU, its own is no copy
        buffer.offload_to_cpu()
    yield
    for buffer in buffers:
        buffer.reload_from_cpu()


@contextlib.contextmanager
def gradients(job):
    job.chunks[0].offload_grad_buffers()
    yield
    job.chunks[0].restore_grad_buffers()


@contextlib.contextmanager
def moved_masters(job):
    job.optimizer.offload_to_cpu()
    yield
    job.optimizer.restore_from_cpu()


@contextlib.contextmanager
def _freed(tensors):
    copies = [tensor.detach().clone() for tensor in tensors]
    assert copies
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
    yield
    for tensor, values in zip(tensors, copies, strict=True):
        tensor.untyped_storage().resize_(values.nbytes)
        tensor.data.copy_(values)


def freed_masters(job):
    return _freed([master for group in job.optimizer.param_groups for master in group["params"]])


def frozen_weights(job):
    return _freed([p for p in job.models[0].parameters() if not p.requires_grad])


def router_bias(job):
    return _freed([layer.mlp.router.expert_bias for layer in job.models[0].decoder.layers])


def _calls(job, bema, folder):
    def swap():
        with bema.swapped():
            return {"loss": torch.tensor(job.evaluate())}

    def export():
        bema.export(folder / "export")
        return exported(folder / "export")

    def save():
        bema.save(folder / "state")
        bema.load(folder / "state")
        return {}

    def state_dict():
        bema.load_state_dict(copy.deepcopy(bema.state_dict()))
        return {}

    def named_tensors():
        return {name: tensor.cpu().clone() for name, tensor in bema.named_tensors()}

    return {call.__name__: call for call in (swap, export, named_tensors, save, state_dict)}


def read_offloaded(setup, offloaded, refused, what, folder):
    trajectory = suite.train(setup(), range(3))  # of a twin: storage that numpy has seen stays
    job = setup()
    bema = job.attach(EVERY_STEP)
    job.step(0)
    job.step(1)
    calls = _calls(job, bema, folder)
    expected = {name: arrays(call()) for name, call in calls.items()}
    with offloaded(job):
        for name, call in calls.items():
            if name in refused:
                with pytest.raises(UsageError, match=f"{what} are offloaded"):
                    call()
            else:
                assert_same(arrays(call()), expected[name])
    for name, call in calls.items():
        assert_same(arrays(call()), expected[name])
    job.step(2)
    averaged = {name: tensor for name, tensor in calls["export"]().items() if name in trajectory[0]}
    assert_close(arrays(averaged), oracle.average(trajectory, update_freq=1), job.dtype)


READS = ("swap", "export", "named_tensors")
ALL = (*READS, "save", "state_dict")


@pytest.mark.parametrize(
    ("setup", "offloaded", "refused", "what"),
    [
        (Setup(**BF16), parameters, READS, "parameters"),
        (Setup(distributed=True), parameters, ALL, "master weights"),  # in fp32 they are the same
        (Setup(**BF16), gradients, (), None),
        (Setup(**BF16), moved_masters, (), None),
        (Setup(**BF16), freed_masters, ALL, "master weights"),
        (Setup(**BF16, frozen="linear_fc2"), frozen_weights, READS, "parameters"),
        (Setup(experts=4, model_options=ROUTER_BIAS), router_bias, ALL, "buffers"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_read_is_right_or_refused(setup, offloaded, refused, what, tmp_path):
    launch(2, read_offloaded, setup, offloaded, refused, what, tmp_path)


def _at_the_wrong_time(folder):
    job = Setup(**BF16)()
    with parameters(job), pytest.raises(UsageError, match="parameters are offloaded"):
        job.attach(EVERY_STEP)
    bema = job.attach(EVERY_STEP)
    suite.train(job, range(2))
    with contextlib.ExitStack() as stack:
        if torch.distributed.get_rank() == 1:
            stack.enter_context(parameters(job))
        with pytest.raises(UsageError, match="parameters are offloaded"):
            bema.export(folder)
    with (
        contextlib.ExitStack() as stack,
        pytest.raises(UsageError, match="offloaded inside"),
        bema.swapped(),
    ):
        stack.enter_context(parameters(job))
    with pytest.raises(UsageError, match="offloaded inside"):  # or it would train the average
        job.step(2)


def test_offloading_before_attach_on_one_rank_and_inside_a_swap(tmp_path):
    launch(2, _at_the_wrong_time, tmp_path / "bema")
