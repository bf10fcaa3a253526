"""The trainer on the machine's GPUs. Each run stops, resumes, and must end as plain torch does.

Imports take most of the time, so the runs of one engine on one number of cards share a process.
"""

import functools
import json
import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
import yaml

from tests import ROOT
from tests.contract import suite
from tests.train.backends.megatron import runs
from tests.train.runs import curve, record

ADAMW = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "fp16": {"enabled": "auto", "initial_scale_power": 10},
    "zero_optimization": {"stage": 2},
}
BF16, FP16, UNPACKED = {"precision": "bf16"}, {"precision": "fp16"}, {"packing": False}
ZERO3, NAMED_ADAMW = {"zero_stage": 3}, {"deepspeed_config": "adamw.json"}
OFFLOAD = {"deepspeed_config": ROOT / "configs/deepspeed/zero3_offload.json"}
TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
PP, CP = {"pipeline_model_parallel_size": 2}, {"context_parallel_size": 2}
VIRTUAL = PP | {"virtual_pipeline_model_parallel_size": 2}
OVERLAP = dict.fromkeys(
    ["use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"], True
)


class Case(NamedTuple):
    engine: str
    cards: int
    precision: dict
    before: dict
    """The settings up to the stop."""
    after: dict


CASES = {
    "default": Case("deepspeed", 1, BF16, {}, {"exact_match.max_new_tokens": 4}),
    "adamw-fp16": Case("deepspeed", 1, FP16, NAMED_ADAMW, NAMED_ADAMW | UNPACKED),
    "from-offload": Case("deepspeed", 1, BF16, OFFLOAD, ZERO3 | {"bema.offload": "all"}),
    "to-offload": Case("deepspeed", 1, BF16, ZERO3 | {"activation_checkpointing": True}, OFFLOAD),
    "megatron": Case("megatron", 1, BF16, {"bema.offload": "theta0"}, OVERLAP),
    "megatron-fp16": Case("megatron", 1, FP16, OVERLAP, UNPACKED | {"bema.offload": "all"}),
    "zero3-to-zero2": Case("deepspeed", 2, BF16, ZERO3, {"zero_stage": 2}),
    "tp-to-pp": Case("megatron", 2, BF16, TP, PP),
    "virtual-to-dp": Case("megatron", 2, FP16, VIRTUAL | UNPACKED, OVERLAP),
    "cp-to-pp": Case("megatron", 2, BF16, CP, PP | UNPACKED),
    "tp-pp-to-cp-dp": Case("megatron", 4, BF16, TP | PP, CP | OVERLAP),
}


def python(cards, folder, *words):
    """Offline, so that a download fails also on a machine that has a network."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc_per_node={cards}"] * (cards > 1)
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    done = subprocess.run(
        [sys.executable, *launcher, *words],
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-8000:]
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    # Heads of 32, which the fused attention kernels take.
    runs.write_model(folder / "source", head_dim=32, num_attention_heads=4, num_key_value_heads=2)
    (folder / "adamw.json").write_text(json.dumps(ADAMW))
    return folder


@pytest.fixture(scope="module")
def data(folder):
    return runs.write_data(folder)


@pytest.fixture(scope="module")
def reference(folder, data):
    return runs.plain_torch(folder / "source", data)


@pytest.fixture(scope="module")
def log_of(folder, data):
    """Makes a case's run, with the others of its process, and returns what it printed."""

    def launches(name, case):
        flags = functools.partial(runs.flags, "source", data, name, case.engine, **case.precision)
        return [flags(**case.before, exit_after_steps=3, eval_every=2), flags(**case.after)]

    @functools.cache
    def failure(engine, cards):
        plan = {
            f"{name}.log": launches(name, case)
            for name, case in CASES.items()
            if (case.engine, case.cards) == (engine, cards)
        }
        (folder / "plan.json").write_text(json.dumps(plan))
        try:
            python(cards, folder, "-m", "tests.gpu.trainer_runs", "plan.json")
        except (AssertionError, subprocess.TimeoutExpired) as error:
            return error

    def log(name):
        if error := failure(CASES[name].engine, CASES[name].cards):
            raise error
        return " ".join((folder / f"{name}.log.0").read_text().split())

    return log


def flat(weights):
    return np.concatenate([weights[name].ravel() for name in sorted(weights)])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.gpus(case.cards)) for name, case in CASES.items()]
)
def test_a_stopped_and_resumed_run_ends_as_plain_torch_does(name, log_of, folder, reference):
    log = log_of(name)
    assert "Traceback" not in log, (folder / f"{name}.log.0").read_text()
    assert "Saved and stopped at step 3" in log and "Resuming after step 3" in log
    assert "unpacked, in padded" not in log and "computed whole" not in log
    found, start = (
        runs.outcome(folder / name),
        flat(suite.arrays(suite.exported(folder / "source"))),
    )
    assert found["loss"] == pytest.approx(reference["loss"], abs=0.02)
    assert found["held_out"] == pytest.approx(reference["held_out"], abs=0.02)
    assert found["grad_norm"] == pytest.approx(reference["grad_norm"], rel=0.05)
    for kind in ("live", "bema", "standard"):
        ours, theirs = flat(found[kind]), flat(reference[kind])
        assert np.linalg.norm(ours - theirs) < 0.15 * np.linalg.norm(theirs - start), kind


def test_the_program_with_its_defaults(tmp_path):
    command = ["-m", "scale_bema.train", "--bema", "--steps=8", "--data.max_eval_examples=8"]
    assert "Saved and stopped" in python(1, tmp_path, *command, "--exit_after_steps=5")
    assert "Resuming after step 5" in " ".join(python(1, tmp_path, *command).split())
    (run,) = (tmp_path / "runs").iterdir()
    settings = yaml.safe_load((run / "config.yaml").read_text())
    assert settings["zero_stage"] == 2 and settings["precision"] in ("bf16", "fp16")
    assert curve(run, "eval/live/loss")[8] < curve(run, "train/loss")[1] - 0.5
    assert record(run / "bema")["verdict"]["trials"]
