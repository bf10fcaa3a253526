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

    return make_plan([*flags, "--memory-bandwidth=1000"])


def _state_bytes(flags):
    from benchmarks.scaling.check_plan import attached

    return attached(flags).state_bytes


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
    assert plan.sharded.beside_masters == pytest.approx(max(real), rel=tolerance, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "billions"), [("8b", 8.03), ("70b", 70.55), ("405b", 405.85)])
def test_models_too_large_to_load(name, billions):
    plan = planned(f"--model={MODELS}/llama-{name}", "--world-size=1024")
    assert round(plan.parameters / 1e9, 2) == billions
    assert plan.sharded.beside_masters == 12 * plan.parameters / 1024
    assert plan.full_copy.beside_masters == 12 * plan.parameters


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "kept", "offloaded", "moved", "crossing"),
    [
        ([], 8, 0, 12, 0),
        (["--bema.method=power"], 4, 0, 12, 0),
        (["--bema.method=ema"], 4, 0, 12, 0),
        (["--bema.method=dema"], 8, 0, 24, 0),
        (["--bema.method=ouema"], 8, 0, 16, 0),
        (["--bema.offload=theta0"], 4, 4, 12, 0),
        (["--bema.offload=theta0", "--bema.method=ouema"], 4, 4, 16, 4),
        (["--bema.offload=all"], 0, 8, 12, 8),
        (["--bema.offload=all", OFFLOADED_OPTIMIZER], 0, 8, 12, 0),
        ([EXTRA], 20, 0, 52, 0),
    ],
)
def test_bytes_for_each_master(flags, kept, offloaded, moved, crossing):
    flags = ["--bema.method=bema", *flags]
    plan = planned(*flags, "--bema.update_freq=5", "--world-size=2", "--link-bandwidth=10")
    masters, cost = plan.parameters / 2, plan.sharded
    assert (cost.beside_masters, cost.offloaded) == (kept * masters, offloaded * masters)
    assert cost.update_seconds == pytest.approx(masters * (moved / 1e12 + crossing / 1e10))
    every = 1 if "--bema.method=power" in flags else 5
    assert cost.step_seconds == pytest.approx(cost.update_seconds / every)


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
    model = [f"--model={MODELS}/llama-8b", "--world-size=64", "--memory-bandwidth=3000"]
    assert main(["plan", *flags, *model, "--bema.method=bema"]) == 0
    lines = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()]
    table = {line[0]: line[1] for line in lines if len(line) == 3}
    assert (table["state on the device"], table["state on the host"]) == (device, host)
    assert table["an update"] == "502 µs"


def checkpoint_table(capsys, *flags):
    model = [f"--model={MODELS}/llama-70b", "--memory-bandwidth=100", "--precision=bf16"]
    assert main(["plan", *model, *flags]) == 0
    lines = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()]
    return dict(line for line in lines if len(line) == 2)


@pytest.mark.slow
def test_a_checkpoint_that_the_file_system_limits(capsys):
    """70.55 billion weights, with 24 bytes each in a checkpoint and 2 in an export."""
    flags = "--world-size=1024", "--storage-bandwidth=0.1"
    table = checkpoint_table(capsys, *flags)
    assert table == {
        "a checkpoint": "1.69 TB",
        "a rank's host copy": "1.65 GB",
        "a save blocks": "66.1 ms",
        "its write": "282 min",
        "a load": "282 min",
        "an exported model": "141 GB",
        "export, 29 writer(s)": "24 min",
        "scale-bema export": "212 min",
    }
    changed = {"a rank's host copy": "0 B", "a save blocks": "282 min"}
    assert checkpoint_table(capsys, *flags, "--async_save=false") == table | changed
    assert checkpoint_table(capsys, *flags, OFFLOADED_OPTIMIZER)["a save blocks"] == "33.1 ms"


@pytest.mark.slow
def test_on_a_fast_file_system_the_ranks_share_the_work():
    flags = f"--model={MODELS}/llama-70b", "--storage-bandwidth=1e6", "--precision=bf16"
    one, eight, many = (planned(*flags, f"--world-size={n}").checkpoint for n in (1, 8, 1024))
    assert one.write_seconds / eight.write_seconds == pytest.approx(8, rel=0.02)
    assert one.load_seconds / eight.load_seconds == pytest.approx(8, rel=0.02)
    # There are 29 files, of which the busiest of 8 ranks writes 4.
    assert one.export_seconds / eight.export_seconds == pytest.approx(29 / 4)
    assert one.export_seconds / many.export_seconds == pytest.approx(29)


@pytest.mark.slow
def test_the_planned_checkpoint_is_the_size_of_a_real_one(inputs, whole):
    from tests.train.runs import BEMA, flags

    cost = planned(*map(str, flags(inputs, whole, *BEMA)), "--world-size=2").checkpoint
    sizes = [
        values.nbytes
        for file in whole.glob("checkpoints/step-00000006/*/*.safetensors")
        for name, values in load_file(file).items()
        if not name.startswith(("fingerprint/", "unaveraged/"))
    ]
    assert cost.nbytes == 2 * cost.rank_bytes == sum(sizes)
    assert cost.export_bytes == sum(
        v.nbytes for v in load_file(whole / "bema/model.safetensors").values()
    )


@pytest.mark.slow
def test_the_default_adds_a_power_average_whose_updates_thin_out(capsys):
    assert main(["plan", "--world-size=1", "--steps=100000", "--memory-bandwidth=1"]) == 0
    printed = capsys.readouterr().out
    assert "keeps 3 fp32 value(s) for each" in printed
    assert 110 < int(re.search(r"power every (\d+) step", printed)[1]) < 125  # about 850 updates


@pytest.mark.slow
def test_an_adapter_gets_one_more_power_average():
    plan = planned("--lora", "--world-size=1")
    assert plan.sharded.beside_masters == 16 * plan.parameters


@pytest.mark.slow
def test_without_a_bandwidth_this_machines_is_measured(capsys):
    assert main(["plan", "--world-size=1"]) == 0
    assert re.search(r"from [\d,.]+ GB/s, measured on this machine's", capsys.readouterr().out)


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
