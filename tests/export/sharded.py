"""On each rank: a sharded model's exports and streams, against an unsharded copy of the swap."""

import copy
import warnings

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from scale_bema import BEMAConfig, attach
from scale_bema.errors import InputError
from tests.contract.suite import exported, streamed
from tests.engines.torch.jobs import whole
from tests.export.models import EXPERTS, TOKENS, assert_equal, build
from tests.export.test_merging import adapted

ADAPTERS = ["rslora in bf16", "fan_in_fan_out", "dora", "modules_to_save", "experts"]


def check_all(engine, folder):
    warnings.simplefilter("ignore")
    check(engine, folder / "moe", build("mixtral", **EXPERTS), merge_adapter=False)
    for name in ADAPTERS:
        check(engine, folder / name, adapted(name).float(), merge_adapter=True)


def check(engine, folder, model, merge_adapter):
    unsharded = copy.deepcopy(model)
    bema, step = {"zero3": zero3, "fsdp2": fsdp2}[engine](model)
    step()
    next(bema.named_tensors(merge_adapter=merge_adapter))
    step()
    with bema.swapped(), deepspeed.zero.GatheredParameters([*model.parameters()]):
        unsharded.load_state_dict({key: whole(t) for key, t in model.state_dict().items()})
    if merge_adapter:
        unsharded = unsharded.merge_and_unload()
    unsharded.half().save_pretrained(folder / "expected")
    options = {"merge_adapter": merge_adapter, "dtype": torch.float16}
    bema.export(folder / "found", **options)
    dist.barrier()
    assert_equal(exported(folder / "found"), exported(folder / "expected"))
    assert_equal(streamed(bema.named_tensors(**options)), exported(folder / "expected"))
    with pytest.raises(InputError, match="overflows"):
        bema.export(folder / "overflow", alpha=1e9, **options)
    step()


def adam(model):
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.02)


def zero3(model):
    partitioning = {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 10**4,
    }
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": partitioning}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam(model), config=config)

    def step():
        engine.backward(engine(TOKENS, labels=TOKENS).loss)
        engine.step()

    return attach(engine, BEMAConfig(update_freq=1, method="bema")), step


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in [*model.modules()]:
        if type(module).__name__.endswith(("DecoderLayer", "GPT2Block")):
            fully_shard(module, mesh=mesh)
    optimizer = adam(fully_shard(model, mesh=mesh))

    def step():
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return attach(model, BEMAConfig(update_freq=1, method="bema"), optimizer=optimizer), step
