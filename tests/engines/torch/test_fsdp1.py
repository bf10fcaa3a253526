"""FSDP1 on CPU ranks. The jobs gather weights through `summon_full_params`."""

import contextlib
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffload,
    FullyShardedDataParallel,
    MixedPrecision,
    ShardingStrategy,
)

from scale_bema import attach
from scale_bema.errors import InputError, UnsupportedError, UsageError
from tests import oracle
from tests.contract import suite
from tests.contract.suite import CONFIG, SETTINGS, arrays, assert_close, assert_same, exported
from tests.engines.torch import jobs
from tests.engines.torch.test_reference import copy_between
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
MIXED = MixedPrecision(torch.bfloat16, reduce_dtype=torch.float32)
launch = partial(run_ranks, preload=jobs.PRELOAD)


def allow_offload_on_cpu():
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.cpu.Stream.synchronize = lambda stream: None


class Vision(jobs.Vision):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor([0.5]))  # FSDP1 takes no scalar


class FSDP1(jobs.Plain):
    def __init__(self, model=jobs.Odd, strategy="FULL_SHARD", orig=False, **settings):
        torch.manual_seed(0)
        allow_offload_on_cpu()
        self.options, self.data_rank, self.module = {}, dist.get_rank(), model()
        self.names = {name for name, p in self.module.named_parameters() if p.requires_grad}
        self.keys = set(self.module.state_dict()) - {"head.weight"}
        if settings.pop("ignore_gate", False):
            settings["ignored_states"] = list(self.module.gate.parameters())
            self.module.gate.weight.register_hook(_summed)
            self.module.gate.bias.register_hook(_summed)
        if strategy == "HYBRID_SHARD":
            settings["device_mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        settings |= {"sharding_strategy": ShardingStrategy[strategy], "use_orig_params": orig}
        wrap = partial(FullyShardedDataParallel, device_id=CPU, **settings)
        if model is jobs.Odd:
            self.module.block = wrap(checkpoint_wrapper(self.module.block))
            if not orig:  # a flat parameter is then frozen as a whole
                self.module.frozen = wrap(self.module.frozen)
        self.model = wrap(self.module)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2, eps=1e-4)

    def masters(self):
        with FullyShardedDataParallel.summon_full_params(self.model, writeback=False):
            found = {_clean(name): p.detach().clone() for name, p in self.model.named_parameters()}
        return {name: found[name] for name in self.names}

    working = masters

    def local_elements(self):
        return sum(p.numel() for p in self.model.parameters() if p.requires_grad)


def _summed(gradient):
    dist.all_reduce(gradient := gradient.clone())
    return gradient


def _clean(name):
    return ".".join(part for part in name.split(".") if not part.endswith("_wrapped_module"))


class Moving(FSDP1):
    """Gives each flat parameter new memory around every pass, as verl's offloading does."""

    def move(self):
        for unit in FullyShardedDataParallel.fsdp_modules(self.model):
            flat = unit._handle.flat_param
            if hasattr(flat, "_local_shard"):
                old = flat._local_shard
                unit._handle.flat_param_to(CPU, copy=True)
                flat._local_shard = flat.data
                old.fill_(torch.nan)

    def step(self, index):
        self.move()
        super().step(index)
        self.move()

    def evaluate(self):
        self.move()
        return super().evaluate()


SET_UPS = {
    "full shard, uneven": (3, [FSDP1, partial(FSDP1, orig=True, forward_prefetch=True)]),
    "kept gathered": (
        2,
        [
            partial(FSDP1, strategy="SHARD_GRAD_OP", mixed_precision=MIXED),
            partial(FSDP1, strategy="SHARD_GRAD_OP", orig=True, ignore_gate=True),
        ],
    ),
    "no shard": (
        2,
        [
            partial(FSDP1, strategy="NO_SHARD"),
            partial(FSDP1, strategy="NO_SHARD", orig=True, mixed_precision=MIXED),
        ],
    ),
    "offload": (
        2,
        [
            partial(FSDP1, cpu_offload=CPUOffload(True), mixed_precision=MIXED),
            partial(FSDP1, cpu_offload=CPUOffload(True), orig=True),
        ],
    ),
    "moved": (2, [partial(Moving, mixed_precision=MIXED), partial(Moving, orig=True)]),
    "channels last and buffers": (2, [partial(FSDP1, Vision)]),
    "hybrid": (4, [partial(FSDP1, strategy="HYBRID_SHARD", orig=True)]),
}


def contracts(run, builds, folder):
    for number, build in enumerate(builds):
        run(build, folder / str(number))
        assert exported(folder / str(number) / "matches_the_oracle/bema").keys() == build().keys


@pytest.mark.parametrize("name", SET_UPS)
def test_contract(name, tmp_path):
    world_size, builds = SET_UPS[name]
    run = suite.run_all if name == "kept gathered" else suite.run_layout
    launch(world_size, contracts, run, builds, tmp_path)


def other_layouts(folder):
    vision = partial(FSDP1, Vision, orig=True), partial(jobs.SplitDDP, Vision)
    for number, (source, target) in enumerate([(FSDP1, jobs.FSDP), vision, vision[::-1]]):
        suite.save_state(source, folder / str(number))
        suite.load_state(target, folder / str(number))
    assert not copy_between(FSDP1, partial(FSDP1, strategy="SHARD_GRAD_OP"))
    assert copy_between(jobs.FSDP, partial(FSDP1, orig=True, cpu_offload=CPUOffload(True)))
    assert copy_between(FSDP1, jobs.Plain)


def test_state_and_reference_weights_move_between_layouts(tmp_path):
    launch(2, other_layouts, tmp_path)


def disturbed_training(build, accumulate):
    """Swaps in the middle of each step, with a backward pass and a pass that fails."""

    def fail(*_):
        raise KeyError

    results = []
    for disturbed in (False, True):
        job = build()
        bema = job.attach(CONFIG)
        for index in range(6):
            job.optimizer.zero_grad()
            for context in (accumulate(job.model), contextlib.nullcontext()):
                with context:
                    job.loss(index).backward()
                if disturbed and index > 2:
                    with bema.swapped():
                        job.loss(50).backward()
                    with (
                        job.module.block.up.register_forward_hook(fail),
                        pytest.raises(KeyError),
                        bema.swapped(),
                    ):
                        job.loss(51)
            job.optimizer.step()
        results.append(arrays(job.masters()))
    assert_same(*results)


def swaps_leave_no_trace():
    for orig in (False, True):
        for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"):
            disturbed_training(partial(FSDP1, strategy=strategy, orig=orig), lambda m: m.no_sync())
        offloaded = partial(FSDP1, orig=orig, cpu_offload=CPUOffload(True))
        disturbed_training(offloaded, contextlib.nullcontext)


def test_a_swap_in_the_middle_of_a_step_leaves_no_trace():
    launch(2, swaps_leave_no_trace)


class Rebinding(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.data = parameter.data - 0.1 * parameter.grad


def changing_parameters(folder):
    job = FSDP1(orig=True)
    job.optimizer = Rebinding(job.model.parameters(), {})
    job.names |= {"frozen.weight"}
    bema = job.attach(CONFIG)
    trajectory = suite.train(job, range(2))
    job.module.frozen.weight.requires_grad_()
    trajectory += suite.train(job, range(2, 5))[1:]
    assert (trajectory[-1]["frozen.weight"] != trajectory[0]["frozen.weight"]).any()
    expected = oracle.average(trajectory, **SETTINGS)
    with FullyShardedDataParallel.summon_full_params(job.model):
        bema.export(folder)
        with pytest.raises(UsageError, match="summon_full_params"), bema.swapped():
            pass
    assert_close(arrays(exported(folder)), expected)
    with bema.swapped(), FullyShardedDataParallel.summon_full_params(job.model):
        assert_close(arrays({"w": job.module.frozen.weight}), {"w": expected["frozen.weight"]})
    assert_same(arrays(job.masters()), trajectory[-1])


def test_unfrozen_rebound_and_summoned_parameters(tmp_path):
    launch(2, changing_parameters, tmp_path / "bema")


def resume_and_rename(folder):
    for orig in (False, True):
        job = FSDP1(orig=orig)
        job.names |= {"frozen.weight"}
        frozen = [p for p in job.model.parameters() if not p.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_()
        bema = job.attach(CONFIG)
        trajectory = suite.train(job, range(4))
        bema.save(folder)
        bema.detach()
        for parameter in frozen:
            parameter.requires_grad_(False)
        bema = job.attach(CONFIG)
        bema.load(folder)
        job.module.gate = nn.Sequential(job.module.gate)
        expected = oracle.average(trajectory, **SETTINGS)
        expected = {name.replace("gate", "gate.0"): values for name, values in expected.items()}
        assert_close(arrays(dict(bema.named_tensors())), expected)
        job.module.gate = nn.Linear(7, 1)
        with pytest.raises(UsageError, match=r"gate\.0\.weight was replaced"):
            job.optimizer.step()


def test_a_state_names_frozen_parameters_and_a_layer_is_wrapped(tmp_path):
    launch(2, resume_and_rename, tmp_path / "state")


def refusals():
    layer = nn.Linear(2, 2)
    early = torch.optim.SGD(layer.parameters())
    model = FullyShardedDataParallel(layer, device_id=CPU)
    with pytest.raises(InputError, match="build it after"):
        attach(model, optimizer=early)
    with pytest.raises(InputError, match="is for DDP"):
        attach(model, optimizer=torch.optim.SGD(model.parameters()), shard_state=True)
    alone, _ = dist.new_subgroups(1)
    stage = nn.ModuleDict({f"layer{dist.get_rank()}": nn.Linear(2, 2)})
    stage = FullyShardedDataParallel(stage, alone, device_id=CPU)
    with pytest.raises(UnsupportedError, match="Pipeline"):
        attach(stage, optimizer=torch.optim.SGD(stage.parameters()))


def test_refusals():
    launch(2, refusals)
