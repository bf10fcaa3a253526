"""Small torch jobs for the contract suite. They gather weights by torch's own means."""

import torch
import torch._dynamo  # optimizers import it on first use, which every rank would repeat
import torch.distributed as dist
from torch import nn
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
