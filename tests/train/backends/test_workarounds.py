"""The trainer's gradients where DeepSpeed has faults. The legs of CI run these on three releases.

The optimizer is SGD, because Adam would hide a gradient of the wrong size.
"""

import json
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version

from scale_bema.data import Order
from scale_bema.errors import UnsupportedError
from tests.engines.deepspeed.launch import job, on_ranks
from tests.train import runs
from tests.train.test_training import examples, mean_loss

pytestmark = pytest.mark.slow

RELEASE = Version(version("deepspeed")).release
STEPS, BATCH, LR = 3, 8, 0.1
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8}}
# The ZeRO settings, and the other entries of the JSON.
SET_UPS = {
    "zero2": ({"stage": 2}, {}),
    "zero2-offload": ({"stage": 2, **OFFLOAD}, {}),
    "zero2-scattered": ({"stage": 2, "overlap_comm": True, "contiguous_gradients": False}, {}),
    "zero1-offload": ({"stage": 1, **OFFLOAD}, {}),
    "zero1-fp32-gradients": ({"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero0-bf16": ({"stage": 0}, BF16),
    "zero0-fp16": ({"stage": 0}, FP16),
}


def plain_sgd(inputs):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(inputs / "model")
    rows, norms = examples(inputs, "train"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    for step in range(STEPS):
        mean_loss(
            model, [rows[i] for i in Order(len(rows), 0).take(BATCH * step, BATCH)]
        ).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms, {name: p.detach() for name, p in model.named_parameters()}


@pytest.fixture(scope="module")
def expected(inputs):
    return on_ranks(1, plain_sgd, inputs)[0]


def flat(weights):
    return torch.cat([weights[name].float().flatten() for name in sorted(weights)])


@pytest.mark.parametrize("name", SET_UPS)
def test_every_micro_batch_counts_once(name, inputs, expected, tmp_path):
    zero, entries = SET_UPS[name]
    config = {"zero_optimization": zero | {"reduce_bucket_size": 2000}, **entries}
    (tmp_path / "ds.json").write_text(json.dumps(config | {"optimizer": {"type": "SGD"}}))
    more = ["--steps", STEPS, "--global_batch_size", BATCH, "--micro_batch_size", 1, "--lr", LR]
    more += ["--deepspeed_config", tmp_path / "ds.json", *runs.STANDARD]
    argv = runs.flags(inputs, tmp_path / "run", *more, adam=False)
    if name == "zero1-fp32-gradients" and (0, 18, 5) <= RELEASE < (0, 19):
        assert f"DeepSpeed {version('deepspeed')} " in runs.refusal(2, argv)
        return

    runs.run(2, argv)
    (norms, weights), tolerance = expected, 0.06 if entries else 1e-4
    logged = runs.curve(tmp_path / "run", "train/grad_norm")
    assert list(logged.values()) == pytest.approx(norms, rel=tolerance)
    start, end = (flat(runs.weights(f / "model")) for f in (inputs, tmp_path / "run"))
    assert (end - flat(weights)).norm() < tolerance * (end - start).norm()


def fused_fp16_step():
    from scale_bema.train.backends.deepspeed import workarounds

    fused = job("FusedJob", 0, "fp16", accumulation=1)
    if RELEASE < (0, 18, 2):
        with pytest.raises(UnsupportedError, match=r"DeepSpeed 0\.18\.. skips every step"):
            workarounds.apply(fused.engine)
        return
    workarounds.apply(fused.engine)
    tokens = fused.tokens(0)
    plain = fused.model()
    plain.load_state_dict(fused.engine.module.state_dict())
    plain(tokens).backward()
    fused.engine.backward(fused.loss(tokens), scale_wrt_gas=False)
    fused.engine.step()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()
    assert fused.engine.get_global_grad_norm() == pytest.approx(norm, rel=0.01)


def test_the_fused_fp16_optimizer_gets_a_scaled_loss():
    on_ranks(1, fused_fp16_step)
