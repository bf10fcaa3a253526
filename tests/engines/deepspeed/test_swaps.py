"""A swap among DeepSpeed's own gathers, and the engine state that it must put back."""

import pytest
import torch
import torch.distributed as dist

from scale_bema import BEMAConfig
from scale_bema.errors import NonFiniteError, UsageError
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


def gather(parameters, modifier_rank=None):
    from deepspeed import zero

    return zero.GatheredParameters(list(parameters.values()), modifier_rank)


def swaps_among_gathers(*arguments, with_views=True, **config):
    plain = job(*arguments, **config)
    final = train(plain, range(4))[-1]
    run = job(*arguments, **config)
    bema = run.attach(CONFIG)
    trajectory = train(run, range(3))
    everything = dict(run.engine.module.named_parameters())
    some = {name: everything[name] for name in ("embed.weight", "gate.bias", "frozen.weight")}
    with gather(everything):
        live = arrays(everything)
    with bema.swapped():
        averaged_loss = run.evaluate()

    def expect(parameters, weights):
        wanted = live | oracle.average(trajectory, weights, **SETTINGS)
        assert_close(arrays(parameters), {name: wanted[name] for name in parameters}, run.dtype)

    for parameters in (everything, some):
        for modifier_rank in (None, 0):
            with gather(parameters, modifier_rank):
                views = {name: p.detach() for name, p in parameters.items() if with_views}
                with bema.swapped():
                    expect(parameters, "bema")
                    expect(views, "bema")
                    with bema.swapped("ema"):
                        expect(parameters, "ema")
                    expect(parameters, "bema")
                    assert run.evaluate() == averaged_loss  # which partitions them again
                expect(parameters, "live")
                expect(views, "live")
            with bema.swapped(), gather(parameters, modifier_rank):
                expect(parameters, "bema")
                with bema.swapped("live"):
                    expect(parameters, "live")
                expect(parameters, "bema")
            with gather(everything):
                assert_same(arrays(everything), live)
    assert_same(train(run, [3])[-1], final)
    assert run.evaluate() == plain.evaluate()

    # An edit lives in one rank's gathered copy alone, until the gather ends.
    with gather(some, modifier_rank=0):
        edited = {name: values * 2 for name, values in arrays(some).items()}
        for parameter in some.values() if dist.get_rank() == 0 else ():
            parameter.data *= 2
        with bema.swapped():
            pass
    with gather(some):
        assert_same(arrays(some), edited)


def copies_into_a_gathered_reference():
    run, reference = job("EngineJob", 3), job("EngineJob", 3)
    bema = run.attach(CONFIG)
    expected = oracle.average(train(run, range(3)), **SETTINGS)
    with gather(reference.trained(), modifier_rank=0):
        bema.copy_to(reference.engine)
        assert_close(arrays(reference.trained()), expected)
    assert_close(arrays(reference.working()), expected)


def among_gathers(precisions, zero):
    for precision in precisions:
        swaps_among_gathers("EngineJob", 3, precision, zero=zero)
    copies_into_a_gathered_reference()


@pytest.mark.parametrize(
    ("world_size", "precisions", "zero"),
    [
        (1, ["fp32", "bf16"], {}),
        (2, ["fp32", "bf16"], {}),
        (4, ["bf16"], {"zero_hpz_partition_size": 2}),
    ],
    ids=["1-rank", "2-ranks", "hpz"],
)
def test_gathered_parameters_stay_whole(world_size, precisions, zero):
    on_ranks(world_size, among_gathers, precisions, zero)


def among_autotp_gathers():
    from deepspeed.module_inject.layers import GatherReplacedLayerParams

    run = job("AutoTPJob", 2)
    bema = run.attach(CONFIG)
    trajectory = train(run, range(3))
    expected = oracle.average(trajectory, **SETTINGS)
    name = "model.layers.0.mlp.up_proj"
    layer = run.engine.module.get_submodule(name)
    gathered = GatherReplacedLayerParams([layer.weight], layer)
    with gathered, pytest.raises(UsageError, match="AutoTP has gathered"), bema.swapped():
        pass
    with bema.swapped():
        assert_close(arrays(run.working()), expected)
        with gathered:
            assert_close(arrays({"": layer.weight}), {"": expected[f"{name}.weight"]})
    assert_same(arrays(run.working()), trajectory[-1])


def test_a_swap_reaches_parameters_that_autotp_has_gathered_before():
    on_ranks(2, among_autotp_gathers)


def puts_engine_state_back():
    from deepspeed.runtime.activation_checkpointing.checkpointing import get_cuda_rng_tracker

    run = job("EngineJob", 3, "bf16", wall_clock_breakdown=True)
    bema = run.attach(CONFIG)
    train(run, range(3))
    run.engine.backward(run.loss(run.tokens(3, 0)))
    run.engine.step()
    micro_step = run.engine.optimizer.micro_step_id
    with pytest.raises(IndexError), bema.swapped():  # leaves the forward timer running
        run.evaluate()
        run.loss(torch.full((2, 6), 99))
    assert run.engine.optimizer.micro_step_id == micro_step
    generators = get_cuda_rng_tracker()
    generators.set_states({"dropout": torch.get_rng_state()})
    with bema.swapped():  # as its `fork` does, which needs a GPU
        generators.states_["dropout"] = torch.Generator().get_state()
    assert torch.equal(generators.get_states()["dropout"], torch.get_rng_state())
    run.engine.backward(run.loss(run.tokens(3, 1)))
    run.engine.step()
    assert_same(arrays(run.masters()), train(job("EngineJob", 3, "bf16"), range(4))[-1])

    expected = train(job("PipelineJob", 0), range(4))[-1]
    run = job("PipelineJob", 0)
    bema = run.attach(CONFIG)
    train(run, range(3))
    with bema.swapped():
        run.engine.reset_activation_shape()  # for shorter sequences than training's
        run.engine.eval_batch(iter([(run.tokens(0)[:, :3],) * 2] * 2))
    assert_same(train(run, [3])[-1], expected)


def test_a_forward_pass_in_a_swap_leaves_the_engine_as_it_was():
    on_ranks(2, puts_engine_state_back)


def ignores_padding(folder):
    for precision in ("fp32", "bf16"):
        run = job("EngineJob", 3, precision)
        optimizer = run.engine.optimizer
        for parameter in run.trained().values():  # as `torch.empty` may leave it
            group, at, size = optimizer.grad_position[optimizer.get_param_id(parameter)]
            used = max(0, parameter.ds_numel - dist.get_rank() * size)
            optimizer.fp32_partitioned_groups_flat[group].data[at + used : at + size] = torch.nan
        bema = run.attach(BEMAConfig(update_freq=1, method="bema"))
        expected = oracle.average(train(run, range(3)), update_freq=1)
        masters = optimizer.fp32_partitioned_groups_flat
        assert any(master.isnan().any() for master in masters) == (dist.get_rank() == 1)
        bema.save(folder / "state")
        bema.load(folder / "state")
        with bema.swapped():
            assert_close(arrays(run.working()), expected, run.dtype)
        bema.export(folder / precision)
        assert_close(arrays(exported(folder / precision)), expected, run.dtype)

    masters[0].data[0] = torch.nan
    with pytest.raises(NonFiniteError, match=r"embed\.weight holds NaN"):
        run.step(3)


def test_uninitialised_padding_is_not_divergence(tmp_path):
    on_ranks(2, ignores_padding, tmp_path)


def clamp_then_swap():
    run = job("EngineJob", 2, "bf16")
    bema = run.attach(CONFIG)
    train(run, range(4))
    for parameter in run.trained().values():
        parameter.data.clamp_(-0.05, 0.05)
    clamped = arrays(run.working())
    with bema.swapped():
        run.evaluate()
    assert_same(arrays(run.working()), clamped)


def test_a_clamp_of_the_working_weights_outlives_a_swap():
    on_ranks(2, clamp_then_swap)
