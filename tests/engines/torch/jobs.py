"""Small torch jobs for the contract suite. They gather weights by torch's own means."""

import copy
from functools import partial

import torch
import torch._dynamo  # optimizers import it on first use, which every rank would repeat
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import scale_bema.engines.torch.adapter  # noqa: F401
from scale_bema import attach
from tests import DEVICE
from tests.contract.suite import Job

PRELOAD = __name__


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(7, hidden), nn.Linear(hidden, 7)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Odd(nn.Module):
    """Prime sizes, tensors with fewer rows than ranks, and tied and frozen ones."""

    def __init__(self, hidden=10):
        super().__init__()
        self.embed = nn.Embedding(13, 7)
        self.block = Block(hidden)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.gate = nn.Linear(7, 1)
        self.head = nn.Linear(7, 13, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.arange(7) / 8)

    def forward(self, seed):
        tokens = torch.randint(13, (2, 6), generator=torch.Generator().manual_seed(seed))
        tokens = tokens.to(DEVICE)
        hidden = self.frozen(self.block(self.embed(tokens)))
        hidden = hidden + self.shift.to(hidden.dtype)
        logits = self.head(hidden * self.gate(hidden).sigmoid())
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())


class Vision(nn.Module):
    """channels_last, BatchNorm, dropout and a scalar parameter."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 11, 3).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(11)
        self.dropout = nn.Dropout(0.2)
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, seed):
        images = torch.randn(4, 3, 5, 5, generator=torch.Generator().manual_seed(seed))
        features = self.dropout(self.norm(self.conv(images.to(DEVICE))))
        logits = features.mean((2, 3)) / self.temperature
        return nn.functional.cross_entropy(logits, torch.arange(4, device=DEVICE))


def whole(tensor):
    if isinstance(tensor, DTensor):  # NCCL cannot gather one that is offloaded
        layout = {"shape": tensor.shape, "stride": tensor.stride()}
        local = tensor.to_local().to(DEVICE)
        tensor = DTensor.from_local(local, tensor.device_mesh, tensor.placements, **layout)
        tensor = tensor.full_tensor()
    return tensor.detach().clone()


class Plain(Job):
    def __init__(self, model=Odd, dtype=torch.float32, options=None, **wrapping):
        torch.manual_seed(0)
        self.dtype, self.options, self.data_rank = dtype, options or {}, 0
        self.module = model().to(DEVICE, dtype)
        self.names = [name for name, p in self.module.named_parameters() if p.requires_grad]
        self.model = self.wrap(self.module, **wrapping)
        self.trained = dict(
            zip(self.names, (p for p in self.model.parameters() if p.requires_grad), strict=True)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2, eps=1e-4)

    def wrap(self, model):
        return model

    def attach(self, config, **options):
        return attach(self.model, config, optimizer=self.optimizer, **self.options, **options)

    def loss(self, index):
        return self.model(100 * index + self.data_rank)

    def step(self, index):
        self.optimizer.zero_grad()
        self.loss(index).backward()
        self.optimizer.step()

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            loss = self.loss(99).item()
        self.model.train()
        return loss

    def masters(self):
        return {name: whole(p) for name, p in self.trained.items()}

    working = masters

    def local_elements(self):
        parts = (p.to_local() if isinstance(p, DTensor) else p for p in self.trained.values())
        return sum(part.numel() for part in parts)


class Wrapped(Plain):
    """Wrappers that add levels to names, at the root and inside."""

    def wrap(self, model):
        model.block = checkpoint_wrapper(model.block)
        model.gate = torch.compile(model.gate, backend="eager")
        return torch.compile(model, backend="eager")


class DDP(Plain):
    def wrap(self, model, **settings):
        self.data_rank = dist.get_rank()
        return DistributedDataParallel(model, **settings)


class SplitDDP(DDP):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, options={"shard_state": True}, **kwargs)

    def local_elements(self):
        widest_row = max(p[0].numel() for p in self.trained.values() if p.ndim)
        return super().local_elements() // dist.get_world_size() + widest_row


class FSDP(Plain):
    def wrap(self, model, replicas=1, tensor=1, checkpointing=False, **settings):
        sizes = replicas, dist.get_world_size() // replicas // tensor, tensor
        mesh = init_device_mesh(DEVICE, sizes, mesh_dim_names=("replicate", "shard", "tensor"))
        self.data_rank = dist.get_rank() // tensor
        if tensor > 1:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(model.block, mesh["tensor"], plan)
        if checkpointing:
            model.block = checkpoint_wrapper(model.block)
        mesh = mesh["replicate", "shard"] if replicas > 1 else mesh["shard"]
        fully_shard(model.block, mesh=mesh, **settings)
        settings.pop("reshard_after_forward", None)
        return fully_shard(model, mesh=mesh, **settings)


class Decoder(nn.Module):
    """As in torchtitan, it runs whichever layers a stage has. Every stage keeps `shift`."""

    def __init__(self, tied=False, frozen=("layers.1",)):
        super().__init__()
        self.embed = nn.Embedding(13, 7)
        self.layers = nn.ModuleDict({str(number): Block(10) for number in range(4)})
        self.head = nn.Linear(7, 13, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.arange(7) / 8)
        self.layers["3"].register_buffer("last", torch.ones(2))
        for name in frozen:
            self.get_submodule(name).requires_grad_(False)

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        for layer in self.layers.values():
            x = layer(x) + self.shift
        return x if self.head is None else self.head(x)

    def stage(self, index, count):
        part = copy.deepcopy(self)
        for number in range(4):
            if number * count // 4 != index:
                del part.layers[str(number)]
        part.embed = part.embed if index == 0 else None
        part.head = part.head if index == count - 1 else None
        return part


class Container(torch.optim.Optimizer):
    """Built like torchtitan's OptimizersContainer: an optimizer of each part's optimizer."""

    def __init__(self, optimizers):
        self.optimizers = optimizers
        super().__init__([p for each in optimizers for p in each.param_groups[0]["params"]], {})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def token_loss(logits, tokens):
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def tokens_of(seed):
    return torch.randint(13, (8, 6), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


class Unsplit(Plain):
    """The pipelines' model, without a pipeline."""

    def __init__(self, **settings):
        super().__init__(partial(Decoder, **settings))

    def loss(self, index):
        return token_loss(self.model(tokens_of(100 * index)), tokens_of(100 * index))


class Pipeline(Job):
    """`depth` ranks in a row, each with `chunks` stages. The other ranks form a mesh for `wrap`."""

    def __init__(self, schedule="1F1B", depth=2, chunks=1, wrap=None, bare=False, **settings):
        torch.manual_seed(0)
        self.model = Decoder(**settings).to(DEVICE)
        self.tied, self.bare, self.options = settings.get("tied"), bare, {}
        sizes = depth, dist.get_world_size() // depth
        self.mesh = init_device_mesh(DEVICE, sizes, mesh_dim_names=("pipeline", "inner"))
        self.data_rank = self.mesh["inner"].get_local_rank() * (wrap != "tensor")
        place, count = self.mesh["pipeline"].get_local_rank(), depth * chunks
        in_v = schedule == "ZBVZeroBubble"
        indices = [place, count - 1 - place] if in_v else range(place, count, depth)
        # Even without the hook, torch's `eval` fails in a V, and changes DDP's later rounding.
        self.has_eval = not in_v and wrap not in ("ddp", "split ddp")
        self.stages = [self.build_stage(index, count, wrap) for index in indices]
        self.parts = [stage.submod for stage in self.stages]
        self.trained = {
            name: parameter
            for part in self.parts
            for name, parameter in getattr(part, "module", part).named_parameters()
            if parameter.requires_grad
        }
        self.optimizer = Container(
            [torch.optim.AdamW(part.parameters(), lr=1e-2, eps=1e-4) for part in self.parts]
        )
        stages = self.stages if chunks > 1 else self.stages[0]
        self.schedule = getattr(pipelining, f"Schedule{schedule}")(stages, 4, token_loss)

    def build_stage(self, index, count, wrap):
        part, inner = self.model.stage(index, count), self.mesh["inner"]
        if wrap == "tensor":
            for block in part.layers.values():
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, inner, plan)
        elif wrap == "fsdp":
            for module in (*part.layers.values(), part):
                fully_shard(module, mesh=inner)
        elif wrap in ("ddp", "split ddp"):
            part = DistributedDataParallel(part, process_group=inner.get_group())
            self.options = {"shard_state": wrap == "split ddp"}
        group = self.mesh["pipeline"].get_group()
        return pipelining.PipelineStage(part, index, count, torch.device(DEVICE), group=group)

    def attach(self, config, **options):
        model = self.parts[0] if self.bare else self.parts
        return attach(model, config, optimizer=self.optimizer, **self.options, **options)

    def run(self, method, index):
        tokens, losses = tokens_of(100 * index + self.data_rank), []
        inputs = [tokens] if any(stage.is_first for stage in self.stages) else []
        is_last = any(stage.is_last for stage in self.stages)
        method(*inputs, **({"target": tokens, "losses": losses} if is_last else {}))
        return sum(loss.item() for loss in losses)

    def step(self, index):
        self.optimizer.zero_grad()
        self.run(self.schedule.step, index)
        for name in ("embed.weight", "head.weight") if self.tied else ():
            if name in self.trained:
                dist.all_reduce(self.trained[name].grad, group=self.mesh["pipeline"].get_group())
        self.optimizer.step()

    def evaluate(self):
        if not self.has_eval:
            return self.run(self.schedule.step, 99)
        with torch.no_grad():
            return self.run(self.schedule.eval, 99)

    def masters(self):
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, {n: whole(p).cpu() for n, p in self.trained.items()})
        return {name: tensor for some in everyones for name, tensor in some.items()}

    working = masters

    def local_elements(self):
        parts = (p.to_local() if isinstance(p, DTensor) else p for p in self.trained.values())
        return sum(part.numel() for part in parts)


class Traced(Pipeline):
    """The stages that torch's tracer cuts."""

    def build_stage(self, index, count, wrap):
        cuts = {
            f"layers.{4 * n // count}": pipelining.SplitPoint.BEGINNING for n in range(1, count)
        }
        pipe = pipelining.pipeline(self.model, (tokens_of(0)[:2],), split_spec=cuts)
        stage = pipe.build_stage(index, torch.device(DEVICE), self.mesh["pipeline"].get_group())
        assert stage.submod is pipe.get_stage_module(index)
        return stage
