"""`scale-bema plan`, against real ranks and against sums done by hand."""

import json
import re

import pytest
from safetensors.torch import load_file

from scale_bema.cli.main import main
from tests import ROOT
from tests.ranks import run_ranks

MODELS = ROOT / "benchmarks/scaling/models"
OFFLOADED_OPTIMIZER = f"--deepspeed_config={ROOT}/configs/deepspeed/zero3_offload.json"


def planned(*flags):
    from scale_bema.cli.plan import make_plan

    return make_plan([*flags])


def _state_bytes(flags):
    from scale_bema.parallel import ranks
    from scale_bema.train import model, resolve, trainer
    from scale_bema.train.config import parse_config

    asked = parse_config(["--bema", *flags])
    model_config = model.model_config(asked.model)
    config, _ = resolve.resolve(asked, ranks.world_size(), model_config)
    backend = trainer.build_backend(config, model_config, 2)
    return trainer.attach_averages(backend, config.bema.averages(), config).state_bytes


def megatron(tensor=1, pipeline=1, *more):
    sizes = f"--tensor_model_parallel_size={tensor}", f"--pipeline_model_parallel_size={pipeline}"
    return ["--engine=megatron", *sizes, *more]


AUTOTP = f"--deepspeed_config={ROOT}/tests/train/autotp.json"
UNTIED = {"tie_word_embeddings": False}
EXTRA = '--bema.extra={"a":{"method":"dema"},"b":{"method":"ouema"}}'
# The world size, the model, the flags, and how far padding may move the fullest rank.
JOBS = {
    "zero3": (3, {}, ["--precision=bf16", EXTRA], 0),
    "zero2": (3, UNTIED, ["--zero_stage=2", "--bema.method=ema"], 0.001),
    "zero0": (2, {}, ["--zero_stage=0"], 0),
    "autotp": (4, UNTIED, [AUTOTP], 0.001),
    "autotp-tied": (2, {}, [AUTOTP], 0.001),
    "tp2-pp2": (4, {"kind": "qwen3", "attention_bias": True}, megatron(2, 2), 0),
    "tp2-biases": (2, UNTIED | {"mlp_bias": True}, megatron(2, 1, "--precision=bf16"), 0),
    "dp2": (2, {"kind": "qwen2"}, megatron(), 0),
    "pp2-cp2-distributed": (
        4,
        UNTIED,
        megatron(1, 2, "--context_parallel_size=2", "--use_distributed_optimizer"),
        0.01,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_the_planned_state_is_that_of_the_fullest_real_rank(name, tmp_path):
    from tests.train.backends.megatron.runs import write_model

    world_size, model, flags, tolerance = JOBS[name]
    flags = [f"--model={write_model(tmp_path, **model)}", *flags]
    engine = "megatron" if "--engine=megatron" in flags else "deepspeed"
    real = run_ranks(world_size, _state_bytes, flags, preload=f"tests.engines.{engine}.preload")
    plan = planned(*flags, f"--world-size={world_size}")
    on_device, _ = plan.state_bytes(plan.local_elements)
    assert on_device == pytest.approx(max(real), rel=tolerance, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "billions"), [("8b", 8.03), ("70b", 70.55), ("405b", 405.85)])
def test_models_too_large_to_load(name, billions):
    plan = planned(f"--model={MODELS}/llama-{name}", "--world-size=1024")
    assert round(plan.parameters / 1e9, 2) == billions
    assert plan.state_bytes(plan.local_elements) == (12 * plan.parameters / 1024, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "device", "host"),
    [
        ([], 12, 0),
        (["--epochs=2"], 12, 0),
        (["--lora"], 16, 0),
        (["--bema.method=power", "--bema.offload=theta0"], 4, 0),
        (["--bema.method=ema"], 4, 0),
        (["--bema.method=dema"], 8, 0),
        (["--bema.method=ouema", "--bema.offload=theta0"], 4, 4),
        (["--bema.method=bema", "--bema.offload=all"], 0, 8),
        (["--bema.method=bema", EXTRA], 20, 0),
    ],
)
def test_bytes_for_each_master(flags, device, host):
    assert planned(*flags, "--world-size=2").state_bytes(1) == (device, host)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "device", "host"),
    [
        (["--config", f"{ROOT}/configs/megatron/llama3_8b.yaml"], "1 GB", "0 B"),
        (["--bema.offload=theta0"], "502 MB", "502 MB"),
        ([OFFLOADED_OPTIMIZER], "0 B", "1 GB"),
    ],
)
def test_the_printed_table_says_where_the_state_lies(flags, device, host, capsys):
    model = [f"--model={MODELS}/llama-8b", "--world-size=64"]
    assert main(["plan", *flags, *model, "--bema.method=bema"]) == 0
    lines = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()]
    table = {line[0]: line[1] for line in lines if len(line) == 3}
    assert (table["state on the device"], table["state on the host"]) == (device, host)


def checkpoint_table(capsys, *flags):
    model = [f"--model={MODELS}/llama-70b", "--precision=bf16"]
    assert main(["plan", *model, *flags]) == 0
    lines = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()]
    return dict(line for line in lines if len(line) == 2)


@pytest.mark.slow
def test_the_sizes_of_a_checkpoint_and_an_export(capsys):
    """70.55 billion weights, with 24 bytes each in a checkpoint and 2 in an export."""
    table = checkpoint_table(capsys, "--world-size=1024")
    assert table["a checkpoint"] == "1.69 TB"
    assert table["a rank's host copy"] == "1.65 GB"
    assert table["an exported model"] == "141 GB"
    blocking = checkpoint_table(capsys, "--world-size=1024", "--async_save=false")
    assert blocking == table | {"a rank's host copy": "0 B"}


@pytest.mark.slow
def test_the_planned_checkpoint_is_the_size_of_a_real_one(inputs, whole):
    from tests.train.runs import BEMA, flags

    plan = planned(*map(str, flags(inputs, whole, *BEMA)), "--world-size=2")
    sizes = [
        values.nbytes
        for file in whole.glob("checkpoints/step-00000006/*/*.safetensors")
        for name, values in load_file(file).items()
        if not name.startswith(("fingerprint/", "unaveraged/"))
    ]
    assert plan.checkpoint_bytes(plan.parameters) == sum(sizes)
    assert plan.checkpoint_bytes(plan.local_elements) == sum(sizes) / 2
    assert plan.export_bytes() == sum(
        v.nbytes for v in load_file(whole / "bema/model.safetensors").values()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, ["--world-size=0"], "--world-size must be from 1"),
        ({}, ["--world-size=8", *megatron(3)], "does not divide the model's 32 attention heads"),
        ({"num_hidden_layers": 10**9}, ["--world-size=8"], "the limit is 1,000"),
        ({"intermediate_size": -1}, ["--world-size=8"], "No model can be built"),
    ],
)
def test_bad_input_is_one_line(changes, flags, message, tmp_path, capsys):
    config = json.loads((MODELS / "llama-8b/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    assert main(["plan", f"--model={tmp_path}", *flags]) == 2
    assert message in capsys.readouterr().err
