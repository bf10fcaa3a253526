"""DeepSpeed's compiled optimizers, on ranks that can build them and on ranks that cannot."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.engines.deepspeed.launch import on_ranks
from tests.train import runs

pytestmark = pytest.mark.slow

OFFLOAD = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
NOTE = "torch's fused Adam takes its place"


def flags(inputs, folder, zero=OFFLOAD, kind="AdamW", **params):
    """On a CPU, it takes `torch_adam: false` to ask for the op."""
    params = {"torch_adam": False, **params} if kind.startswith("Adam") else params
    config = {"optimizer": {"type": kind, "params": params}, "zero_optimization": zero}
    (path := folder.with_suffix(".json")).write_text(json.dumps(config))
    return runs.flags(inputs, folder, *runs.BEMA, "--deepspeed_config", path, "--weight_decay", 0.1)


def _launch(builds, without_compiler, argv):
    """The launch's result, and the class of its optimizer."""
    from scale_bema.train.backends.deepspeed.backend import DeepSpeedBackend

    os.environ["TORCH_EXTENSIONS_DIR"] = str(builds)
    if (rank := int(os.environ["RANK"])) in without_compiler:
        os.environ.update(
            CXX=str(builds / "none"), TORCH_EXTENSIONS_DIR=str(builds / f"rank{rank}")
        )
    used, step = set(), DeepSpeedBackend.train_step

    def train_step(backend, *args):
        used.add(type(backend.adapter.partitions.stepper(0)).__name__)
        return step(backend, *args)

    DeepSpeedBackend.train_step = train_step
    result = runs.launch(argv)
    return result if isinstance(result, Exception) else used.pop()


def test_a_run_goes_back_and_forth_between_the_op_and_torch(inputs, tmp_path, capsys):
    builds = Path(os.environ.get("TORCH_EXTENSIONS_DIR", tmp_path))
    # It may take longer than a test's ranks live.
    build = "from deepspeed.ops import op_builder; op_builder.CPUAdamBuilder().load()"
    environment = os.environ | {"TORCH_EXTENSIONS_DIR": str(builds)}
    subprocess.run([sys.executable, "-c", build], env=environment, check=True, timeout=900)
    launch = partial(on_ranks, 2, _launch, builds)
    parts = [*flags(inputs, tmp_path / "parts", bias_correction=True), "--exit_after_steps", 2]
    assert on_ranks(1, _launch, builds, [], flags(inputs, tmp_path / "whole")) == [
        "DeepSpeedCPUAdam"
    ]
    for without_compiler, expected in (
        ([], "DeepSpeedCPUAdam"),
        ([1], "AdamW"),
        ([], "DeepSpeedCPUAdam"),
    ):
        assert launch(without_compiler, parts) == [expected] * 2
        printed = " ".join(capsys.readouterr().out.split())
        noted = NOTE in printed and "Building DeepSpeed's CPUAdam failed on rank 1" in printed
        assert noted == bool(without_compiler)
    runs.assert_same_run(tmp_path / "parts", tmp_path / "whole", tolerance=1e-5)


def test_adam_keeps_its_kind_of_weight_decay(inputs, tmp_path):
    argv = flags(inputs, tmp_path / "run", {"stage": 1}, "Adam", adam_w_mode=False)
    assert on_ranks(1, _launch, tmp_path, [0], [*argv, "--steps", 1]) == ["Adam"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"bias_correction": False}, "bias_correction in the"), ({"kind": "Lion"}, "Only Adam and")],
)
def test_what_torch_cannot_stand_in_for_is_refused(options, message, inputs, tmp_path):
    argv = flags(inputs, tmp_path / "run", **options)
    refusal = runs.refusal(2, argv, partial(_launch, tmp_path, [0, 1]))
    assert refusal.startswith("Building DeepSpeed's CPU") and message in refusal
