"""`named_tensors`, `export(dtype=)`, and what is refused before the first step."""

import json
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from scale_bema import BEMAConfig, attach
from scale_bema.errors import InputError, UnsupportedError, UsageError
from scale_bema.hook import exporting
from scale_bema.sharding import assembly
from tests import oracle
from tests.contract.suite import arrays, assert_close, exported
from tests.ranks import run_ranks


class Run:
    def __init__(self, dtype=torch.float32, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)).to(dtype)
        self.model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.model.register_buffer("count", torch.tensor(2**40))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.bema = attach(
            self.model, BEMAConfig(1, method="bema"), optimizer=self.optimizer, **options
        )
        self.trajectory = [self.weights()]
        for _ in range(3):
            self.step()

    def weights(self):
        return arrays({key: p.detach().clone() for key, p in self.model.named_parameters()})

    def step(self):
        self.model(torch.ones(3, dtype=self.model[0].bias.dtype)).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.trajectory.append(self.weights())

    def average(self, **read):
        return oracle.average(self.trajectory, update_freq=1, **read)


@pytest.mark.parametrize("read", [{}, {"weights": "ema"}, {"alpha": -0.3}])
def test_the_stream_has_the_average_in_memory_of_its_own(read):
    run = Run()
    with run.bema.swapped("ema"):
        streamed = dict(run.bema.named_tensors(**read))
    assert streamed.keys() == run.model.state_dict().keys()
    assert_close(arrays(streamed), run.average(**read))
    for _, tensor in run.bema.named_tensors("live"):
        tensor.zero_()
    assert_close(run.weights(), run.trajectory[-1])


def test_the_stream_lists_its_tensors_without_reading_one(monkeypatch):
    run = Run()
    monkeypatch.delattr(assembly, "fill")  # which every read calls
    specs = run.bema.named_tensors(dtype=torch.bfloat16).specs
    assert list(specs) == ["0.bias", "0.weight", "1.bias", "1.weight", "count", "mask"]
    assert specs["0.weight"] == ((4, 3), torch.bfloat16)
    assert specs["count"] == ((), torch.int64)


def test_training_goes_on_after_a_loop_that_ended_early():
    run = Run()
    stream = run.bema.named_tensors()
    next(stream)
    assert torch.is_grad_enabled()
    run.step()
    assert_close(arrays(dict(run.bema.named_tensors())), run.average())
    with pytest.raises(UsageError, match="called at step 3"):
        next(stream)


def test_a_stream_never_mixes_two_sets_of_weights(tmp_path):
    run = Run()
    run.bema.save(tmp_path / "state")
    streams = [run.bema.named_tensors() for _ in range(3)]
    with run.bema.swapped(), pytest.raises(UsageError, match="swap began"):
        next(streams[0])
    run.bema.load(tmp_path / "state")
    with pytest.raises(UsageError, match="moved on"):
        next(streams[1])
    run.bema.detach()
    with pytest.raises(UsageError, match="detached"):
        next(streams[2])


@pytest.mark.parametrize(
    ("trained_in", "dtype"), [(torch.float32, torch.float16), (torch.bfloat16, torch.float32)]
)
def test_another_dtype_is_rounded_once_from_the_state(trained_in, dtype, tmp_path):
    run = Run(trained_in)
    run.bema.export(tmp_path, dtype=dtype)
    found = exported(tmp_path)
    assert found.pop("count") == 2**40
    assert {tensor.dtype for tensor in found.values()} == {dtype}
    assert found["mask"].tolist() == [0, -torch.inf]
    assert_close(arrays(found), run.average(), dtype)


@pytest.mark.parametrize("key", ["1.bias", "mask"])
def test_an_overflow_is_refused(key, tmp_path):
    run = Run()
    run.model.state_dict()[key].fill_(1e5)
    with pytest.raises(InputError, match=f"{key} holds 100000, which overflows torch.float16"):
        run.bema.export(tmp_path / "out", "live", dtype=torch.float16)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("bad", [{"dtype": torch.int8}, {"dtype": "bf16"}, {"average": "none"}])
def test_a_bad_argument_is_refused_at_the_call(bad):
    with pytest.raises(InputError):
        Run().bema.named_tensors(**bad)


@pytest.mark.slow
def test_the_configs_of_all_parts_name_the_dtype(tmp_path):
    from transformers import AutoConfig, AutoModel

    from tests.integrations.transformers.test_architectures import LLAVA

    AutoModel.from_config(AutoConfig.for_model("llava", **LLAVA)).save_pretrained(tmp_path / "base")
    model = AutoModel.from_pretrained(tmp_path / "base")
    bema = attach(model, optimizer=torch.optim.SGD(model.parameters()))
    with warnings.catch_warnings(action="ignore"):  # it has no tokenizer
        bema.export(tmp_path / "out", "live", dtype=torch.bfloat16)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["dtype"] == config["text_config"]["dtype"] == "bfloat16"
    assert AutoModel.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    assert model.config.dtype == torch.float32


def test_a_model_that_cannot_be_exported_is_attached_and_fails_the_trial_export(tmp_path):
    model = nn.Linear(1, 1)
    model.register_buffer("phases", torch.ones(1, dtype=torch.complex128))
    with warnings.catch_warnings(action="error"):
        bema = attach(model, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(UnsupportedError, match="phases has dtype"):
        exporting.check(bema.adapter, target=tmp_path / "bema")
    assert not list(tmp_path.iterdir())


def stream_on_rank_1_alone():
    group = dist.new_group([1])
    if dist.get_rank() == 1:
        run = Run(process_group=group)
        assert_close(arrays(dict(run.bema.named_tensors())), run.average())


@pytest.mark.slow
def test_a_stream_stays_within_the_hooks_process_group():
    run_ranks(2, stream_on_rank_1_alone, preload="tests.engines.torch.jobs")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_sharded_experts_and_adapters(engine, tmp_path):
    from tests.export import sharded

    run_ranks(2, sharded.check_all, engine, tmp_path, preload="tests.engines.deepspeed.preload")
