"""Mapping tensors to shards, and the distributed set-ups that are refused."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from scale_bema import attach
from scale_bema.engines.torch.adapter import RowPartitioner
from scale_bema.engines.torch.placement import shards_of
from scale_bema.errors import InputError, UnsupportedError
from tests.engines.torch.jobs import PRELOAD
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow


def box(shard):
    return tuple(slice(a, a + n) for a, n in zip(shard.offset, shard.size, strict=True))


def check_pairs(whole, pairs):
    """Each shard holds the right values, and each element has one owner."""
    owners = torch.zeros(whole.shape)
    for shard, local in pairs:
        assert torch.equal(shard.view(local), whole[box(shard)])
        owners[box(shard)] += shard.owned
    dist.all_reduce(owners)
    assert (owners == 1).all()


def map_dtensors():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    plain = [Replicate(), Shard(0), Shard(1), Shard(2)]
    cases = [
        (mesh, shape, placements)
        for shape in [(1, 2, 3), (5, 7, 3)]
        for placements in itertools.product(plain, plain)
    ]
    for dim in range(3):
        fused = _StridedShard(dim, split_factor=2)  # such as gate and up projections in one tensor
        cases.append((mesh["inner"], (4, 8, 12), [fused]))
        cases.append((mesh, (4, 8, 12), [fused, Shard(dim)]))
        cases.append((mesh, (4, 8, 12), [Shard((dim + 1) % 3), fused]))
    for some_mesh, shape, placements in cases:
        whole = torch.arange(torch.Size(shape).numel()).view(shape).float()
        tensor = distribute_tensor(whole, some_mesh, placements, src_data_rank=None)
        check_pairs(whole, [(shard, tensor.to_local()) for shard in shards_of("w", tensor, 0)])


def test_shards_match_any_placement():
    run_ranks(4, map_dtensors, preload=PRELOAD)


def partition_random_models():
    generator = random.Random(0)
    for _ in range(30):
        shapes = [
            [generator.randrange(6) for _ in range(generator.randrange(4))]
            for _ in range(generator.randrange(1, 5))
        ]
        wholes = {
            str(n): 1.0 + torch.arange(torch.Size(s).numel()).view(s) for n, s in enumerate(shapes)
        }
        parameters = {key: torch.zeros_like(whole) for key, whole in wholes.items()}
        replicas = RowPartitioner(dist.group.WORLD, 0)
        held = replicas.partition(parameters)
        for key, whole in wholes.items():
            pairs = [(s, p if rows is None else p[rows]) for [s], p, rows in held if s.key == key]
            for shard, local in pairs:
                local.copy_(whole[box(shard)])
            check_pairs(whole, pairs)
        replicas.broadcast()
        assert all(torch.equal(parameters[key], wholes[key]) for key in wholes)


def test_replicas_divide_any_model_exactly():
    run_ranks(3, partition_random_models, preload=PRELOAD)


def refused(model, error, message, optimizer=None, **options):
    with pytest.raises(error, match=message):
        attach(model, optimizer=optimizer or torch.optim.SGD(model.parameters()), **options)


def refusals():
    mesh = init_device_mesh("cpu", (2,))
    model = nn.Linear(2, 2)
    early = torch.optim.SGD(model.parameters())
    fully_shard(model, mesh=mesh)
    refused(model, InputError, "after `fully_shard`", early)
    refused(model, InputError, "needs the DistributedDataParallel", shard_state=True)

    torch.manual_seed(dist.get_rank())
    refused(nn.Linear(2, 2), UnsupportedError, "weight differs between ranks 0 and 1")
    summands = nn.ParameterList([DTensor.from_local(torch.ones(2), mesh, [Partial()])])
    refused(summands, UnsupportedError, "Partial")


def test_unmappable_set_ups_are_refused_on_every_rank():
    run_ranks(2, refusals, preload=PRELOAD)
