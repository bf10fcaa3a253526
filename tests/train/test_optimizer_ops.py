"""DeepSpeed's compiled optimizers, on ranks that can build them and on ranks that cannot."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from scale_bema.errors import InputError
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
    more = [*runs.BEMA, "--deepspeed_config", path, "--weight_decay", 0.1]
    return runs.flags(inputs, folder, *more, adam=kind != "Lion")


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
        used.add(type(backend.adapter.partitions.inner_optimizer(0)).__name__)
        return step(backend, *args)

    DeepSpeedBackend.train_step = train_step
    result = runs.launch(argv)
    return result if isinstance(result, Exception) else used.pop()


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """A folder with CPUAdam, whose build may take longer than a test's ranks live."""
    builds = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or tmp_path_factory.mktemp("builds"))
    build = "from deepspeed.ops import op_builder; op_builder.CPUAdamBuilder().load()"
    environment = os.environ | {"TORCH_EXTENSIONS_DIR": str(builds)}
    subprocess.run([sys.executable, "-c", build], env=environment, check=True, timeout=900)
    return builds


def test_a_run_goes_back_and_forth_between_the_op_and_torch(builds, inputs, tmp_path, capsys):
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


GRADIENTS = [[0.5, -0.25, 0.125, 1.0], [0.01, 0.5, -0.02, 0.03], [-0.02, 0.01, 0.25, 0.01]]
RATES = {"lr": 0.1, "betas": [0.8, 0.5], "eps": 1e-3, "weight_decay": 0.3}
NEUTRAL = {"bias_correction": True, "amsgrad": False, "set_grad_none": True, "foreach": False}


def adam_by_hand(entries):
    """Kingma and Ba's algorithm from weights of 1, in plain Python."""
    weights, (b1, b2) = [], RATES["betas"]
    for gradients in zip(*GRADIENTS, strict=True):
        w, m, v, peak = 1.0, 0.0, 0.0, 0.0
        for t, g in enumerate(gradients, 1):
            if entries.get("adam_w_mode", entries.get("adamw_mode", True)):
                w -= RATES["lr"] * RATES["weight_decay"] * w
            else:
                g += RATES["weight_decay"] * w
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
            peak = max(peak, v) if entries.get("amsgrad") else v
            c1, c2 = (1 - b1**t, 1 - b2**t) if entries.get("bias_correction", True) else (1, 1)
            w -= RATES["lr"] * m / c1 / ((peak / c2) ** 0.5 + RATES["eps"])
        weights.append(w)
    return weights


def _step_with(builds, path, cases):
    """For each case, the class that the trainer chooses and its weights, or else the refusal."""
    import deepspeed

    from scale_bema.engines.deepspeed import cpu
    from scale_bema.train.backends.deepspeed.engine_config import build_optimizer_op, engine_config
    from scale_bema.train.config import parse_config
    from scale_bema.train.resolve import resolve

    def outcome(zero, entries):
        optimizer = {"type": "Adam", "params": RATES | entries}
        path.write_text(json.dumps({"optimizer": optimizer, "zero_optimization": zero}))
        settings, _ = resolve(
            parse_config([f"--deepspeed_config={path}", "--clip_grad=0"]), 1, None
        )
        try:
            config = engine_config(settings, settings.backend, 4, on_cpu=True)
            build_optimizer_op(config, [], offloaded=settings.backend.masters_on_host())
        except InputError as error:
            return str(error), None
        model = torch.nn.Linear(4, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        engine, optimizer, *_ = deepspeed.initialize(model=model, config=config)
        for gradient in GRADIENTS:
            engine.backward(engine(torch.tensor(gradient)).sum())
            engine.step()
        return type(optimizer.optimizer).__name__, model.weight[0].tolist()

    os.environ["TORCH_EXTENSIONS_DIR"] = str(builds)
    cpu.prepare()
    return [outcome(zero | {"reduce_bucket_size": 64}, entries) for zero, entries in cases]


def test_adams_entries_are_obeyed_or_refused(builds, tmp_path):
    cases = [
        (NEUTRAL | {"fp32_optimizer_states": False}, "AdamW"),
        ({"adam_w_mode": False}, "Adam"),
        ({"amsgrad": True, "foreach": True}, "AdamW"),
        (NEUTRAL | {"torch_adam": False, "fused": True}, "DeepSpeedCPUAdam"),
        ({"bias_correction": False, "adamw_mode": False}, "DeepSpeedCPUAdam"),
        ({"bias_correction": False, "torch_adam": True}, "bias_correction needs DeepSpeed's"),
        ({"amsgrad": True, "torch_adam": False}, "amsgrad needs torch's"),
        ({"momentum": 0.9}, "unexpected keyword argument 'momentum'"),
        ({"momentum": 0.9, "torch_adam": False}, "unexpected keyword argument 'momentum'"),
    ]
    asked = [(OFFLOAD, entries) for entries, _ in cases]
    (outcomes,) = on_ranks(1, _step_with, builds, tmp_path / "ds.json", asked)
    for (entries, expected), (found, weights) in zip(cases, outcomes, strict=True):
        if " " in expected:
            assert expected in found
        else:
            assert (found, weights) == (expected, pytest.approx(adam_by_hand(entries), abs=1e-5))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"bias_correction": False}, "bias_correction in the"), ({"kind": "Lion"}, "Only Adam and")],
)
def test_what_torch_cannot_stand_in_for_is_refused(options, message, inputs, tmp_path):
    argv = flags(inputs, tmp_path / "run", **options)
    refusal = runs.refusal(2, argv, partial(_launch, tmp_path, [0, 1]))
    assert refusal.startswith("Building DeepSpeed's CPU") and message in refusal
