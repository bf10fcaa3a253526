"""Pipeline stages: who stores what, and the splits that are refused."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.nn.utils import prune

from scale_bema import attach
from scale_bema.errors import CheckpointError, InputError, UnsupportedError
from tests import oracle
from tests.contract import suite
from tests.contract.suite import CONFIG, SETTINGS, arrays, assert_close, assert_same
from tests.engines.torch.jobs import PRELOAD, Decoder, Pipeline, Unsplit
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow


def optimizer_of(parts):
    return torch.optim.SGD(nn.ModuleList(parts).parameters(), lr=0.1)


def attach_to(parts, **options):
    return attach(parts, CONFIG, optimizer=optimizer_of(parts), **options)


def decoder_stages(*indices, count=2, **settings):
    torch.manual_seed(0)
    model = Decoder(**settings)
    return [model.stage(index, count) for index in indices]


def exports_are_whole(folder):
    job = Pipeline("Interleaved1F1B", chunks=2)
    bema = job.attach(CONFIG)
    trajectory = suite.train(job, range(3))
    # Without a collective, the last rank unfreezes one layer and prunes another.
    if dist.get_rank() == 1:
        job.parts[0].layers["1"].requires_grad_()
        prune.identity(job.parts[1].head, "weight")
    bema.export(folder / "export")
    bema.save(folder / "state")
    exported, expected = suite.exported(folder / "export"), oracle.average(trajectory, **SETTINGS)
    prune.identity(job.model.head, "weight")
    expected["head.weight_orig"] = expected.pop("head.weight")
    assert exported.keys() == job.model.state_dict().keys()
    assert_close(arrays(exported), arrays(job.model.state_dict()) | expected)
    assert_same(arrays(suite.streamed(bema.named_tensors())), arrays(exported))
    bema.copy_to(job.model)
    assert_same(arrays(job.model.state_dict()), arrays(exported))


def test_an_export_has_every_stages_weights_and_buffers(tmp_path):
    run_ranks(2, exports_are_whole, tmp_path, preload=PRELOAD)


def save_tied(folder):
    job = Pipeline(tied=True)
    bema = job.attach(CONFIG)
    trajectory = suite.train(job, range(5))
    bema.save(folder)
    return trajectory


def test_a_weight_tied_across_stages_resumes_without_a_pipeline(tmp_path):
    trajectory = run_ranks(2, save_tied, tmp_path / "state", preload=PRELOAD)[0]
    job = Unsplit(tied=True)
    job.module.load_state_dict({k: torch.tensor(v) for k, v in trajectory[-1].items()}, False)
    bema = job.attach(CONFIG)
    bema.load(tmp_path / "state")
    trajectory = [{name: step[name] for name in job.trained} for step in trajectory]
    trajectory += suite.train(job, range(5, 8))[1:]
    bema.export(tmp_path / "export")
    exported = arrays(suite.exported(tmp_path / "export"))
    assert "head.weight" not in exported
    assert_close(exported, oracle.average(trajectory, **SETTINGS))


def load_tied(folder, weights):
    job = Pipeline(tied=True)
    for part in job.parts:
        part.load_state_dict(weights, strict=False)
    with pytest.raises(CheckpointError, match=r"head\.weight"):
        job.attach(CONFIG).load(folder)


def test_a_stage_whose_tied_weight_has_no_saved_state_does_not_start_it_afresh(tmp_path):
    job = Unsplit(tied=True)
    bema = job.attach(CONFIG)
    suite.train(job, range(3))
    bema.save(tmp_path / "state")
    run_ranks(2, load_tied, tmp_path / "state", job.module.state_dict(), preload=PRELOAD)


def test_stages_in_one_process_may_share_a_layer():
    first, last = decoder_stages(0, 1)
    last.embed = first.embed
    optimizer = optimizer_of([first, last])
    bema = attach([first, last], CONFIG, optimizer=optimizer)
    for _ in range(3):
        last.layers["2"](first(torch.arange(5))).square().mean().backward()
        optimizer.step()
    exported = suite.streamed(bema.named_tensors("live"))
    assert_same(arrays(exported), arrays(first.state_dict() | last.state_dict()))


def refused(parts, message, error=UnsupportedError):
    with pytest.raises(error, match=message):
        attach_to(parts)


def renumbered(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def refusals():
    rank = dist.get_rank()
    place = rank // 2
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "data"))

    def in_schedule(part, count=2):
        return PipelineStage(part, place, count, torch.device("cpu"), group=mesh.get_group(0))

    refused([renumbered(place)], r"0\.weight differs between ranks 0 and 2")
    refused([fully_shard(renumbered(place), mesh=mesh["data"])], r"0\.weight differs")
    refused([renumbered(0), renumbered(0)], r"0\.weight is trained in two stages of rank 0")
    refused([renumbered(0)[: 1 + place]], r"0\.weight is trained in ranks 0 and 2")
    stage = in_schedule(renumbered(0))  # only the schedule tells these from replicas
    refused([stage.submod], r"0\.weight is trained in ranks 0 and 2")
    frozen = nn.ModuleDict({"0": renumbered(place).requires_grad_(False)})
    refused([frozen, *decoder_stages(place)], r"0\.0\.weight differs between ranks 0 and 2")

    [part] = decoder_stages(place)
    part.position = nn.Parameter(torch.zeros(7))  # which a split has left in every stage
    refused([part], "position is trained in ranks 0 and 2")
    del part.position
    part.shift += place
    refused([part], "shift differs between ranks 0 and 2")

    [part] = decoder_stages(place)
    other = copy.deepcopy(part)
    if rank == 3:
        part.head.weight.data += 1
        other.head.requires_grad_(False)
    refused([part], r"head\.weight differs between ranks 2 and 3")
    refused([other], "ranks 2 and 3")

    stage = in_schedule(*decoder_stages(place, count=4), count=4)
    refused([stage.submod], "No rank passed pipeline stage 2", InputError)
    [part] = decoder_stages(place)
    with pytest.raises(InputError, match="even in a frozen pipeline stage"):
        attach(part, optimizer=optimizer_of([part]) if place else None)

    optimizer = optimizer_of([part])
    bema = attach(part, CONFIG, optimizer=optimizer)
    for _ in range(3):
        sum(parameter.sum() for parameter in part.parameters()).backward()
        optimizer.step()
        part.shift += place
    with pytest.raises(UnsupportedError, match="buffer shift is in several pipeline stages"):
        bema.named_tensors()
    part.register_buffer("shift", part.shift, persistent=not place)
    assert torch.equal(dict(bema.named_tensors())["shift"], torch.arange(7) / 8)


def test_ambiguous_splits_are_refused_on_every_rank():
    run_ranks(4, refusals, preload=PRELOAD)


def export_llama(folder):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 11}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes))
    part = copy.deepcopy(model)
    part.model.layers[1 - dist.get_rank()] = None
    if dist.get_rank() == 0:
        part.model.norm = part.lm_head = None
    else:
        part.model.embed_tokens = None
    bema = attach_to([part])
    bema.export(folder, "live")
    bema.detach()
    loaded = LlamaForCausalLM.from_pretrained(folder)
    assert_same(arrays(loaded.state_dict()), arrays(model.state_dict()))

    model, part = (get_peft_model(m, LoraConfig(target_modules=["q_proj"])) for m in (model, part))
    assert dict(attach_to([part]).named_tensors("live")).keys() == model.state_dict().keys()


def test_stages_of_a_transformers_model_export_its_folder(tmp_path):
    run_ranks(2, export_llama, tmp_path / "export", preload=PRELOAD)
