"""`pretrain_gpt` with Transformer Engine's layers and Adam, and the commands on its checkpoints.

The commands run in pytest's own process, which like many a login node has no Transformer Engine.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader, load

from scale_bema.cli.main import main
from tests import oracle
from tests.contract.suite import assert_close, assert_same
from tests.integrations.megatron_lm import runs
from tests.integrations.megatron_lm.runs import SETTINGS, STEPS
from tests.posthoc import folders
from tests.posthoc.sharded import PICKLE, loaded
from tests.ranks import RankFailed, run_ranks
from tests.with_transformer_engine import WHEEL

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not WHEEL.is_dir(), reason="needs the environment of `make test-megatron`"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

launch = partial(run_ranks, preload="tests.with_transformer_engine.preload")

LAYERS = f"--transformer-impl transformer_engine {runs.NO_DROPOUT}"
TRAINING = "--bf16 --use-distributed-optimizer"
RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"  # which stores the masters under their names
PRECISION_AWARE = "--use-precision-aware-optimizer"
GAMMA, STOP = 3, 5
# On fewer validation samples, the lead of the fit may be noise. Large batches keep it quick.
VALIDATION = "--eval-iters 4 --eval-global-batch-size 32 --eval-micro-batch-size 16"
BEMA = f"{runs.BEMA} --bema-gamma {GAMMA} {VALIDATION}"


@dataclass(frozen=True)
class Recipe:
    model_class: str
    model: str
    training: str
    resumed_format: str = RESHARDABLE


RECIPES = {
    "dense": Recipe(
        "LlamaForCausalLM",
        "",
        f"{PRECISION_AWARE} --overlap-grad-reduce --overlap-param-gather",
        resumed_format="",  # Megatron's default
    ),
    "experts": Recipe(
        "Qwen3MoeForCausalLM",
        "--num-experts 4 --moe-grouped-gemm --moe-token-dispatcher-type alltoall --qk-layernorm"
        " --untie-embeddings-and-output-weights",
        f"{PRECISION_AWARE} --expert-model-parallel-size 2",
    ),
    "fp32-masters": Recipe("LlamaForCausalLM", "", "--tensor-model-parallel-size 2"),
}


@dataclass(frozen=True)
class Run:
    """A finished run on two ranks, with a checkpoint of each step."""

    recipe: Recipe
    data: str
    folder: Path

    @property
    def flags(self):
        return f"{self.data} {LAYERS} {TRAINING} {self.recipe.model} {self.recipe.training}"

    @property
    def is_precision_aware(self):
        return PRECISION_AWARE in self.recipe.training

    def masters(self, step):
        """By torch's own reader, from what Megatron's optimizer stored."""
        working = runs.weights(self.folder, step)
        stored = {f"optimizer.state.param.{k}": torch.empty(v.shape) for k, v in working.items()}
        load(stored, storage_reader=FileSystemReader(self.folder / f"iter_{step:07d}"))
        masters = dict(zip(working, (tensor.numpy() for tensor in stored.values()), strict=True))
        if self.is_precision_aware:
            for name, remainders in masters.items():
                assert np.abs(remainders).max() > 2**10  # no weight is that large
                bits = working[name].view(np.int32) + remainders.astype(np.int32)
                masters[name] = bits.view(np.float32)
        return masters

    def trajectory(self):
        """What the hook follows. Step 1 stands in for step 0, which the average does not use."""
        read = partial(runs.weights, self.folder) if self.is_precision_aware else self.masters
        return [read(max(step, 1)) for step in range(STEPS + 1)]


@pytest.fixture(scope="module", params=RECIPES)
def run(request, data, tmp_path_factory):
    run = Run(RECIPES[request.param], data, tmp_path_factory.mktemp(request.param))
    launch(2, runs.entry, run.folder, f"{run.flags} {RESHARDABLE} {BEMA}")
    return run


def export(checkpoint, out, *flags):
    status, said = folders.export(checkpoint, out, PICKLE, *flags)
    assert status == 0, said
    return out


def assert_has_values(folder, wanted):
    """Within fp32 arithmetic, in any order. The test of the logits shows each value's place."""
    found, expected = (
        np.sort(np.concatenate([np.asarray(tensor).ravel() for tensor in tensors.values()]))
        for tensors in (folders.weights(folder), wanted)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=3e-7)


def test_the_shipped_weights_are_the_oracles(run, tmp_path):
    stated = runs.record(run.folder / "bema")
    assert stated["weights"] == "mix"
    wanted = oracle.mix(run.trajectory(), stated["mix"], gamma=GAMMA, **SETTINGS)
    assert_close(runs.weights(run.folder / "megatron/bema"), wanted, torch.bfloat16)

    # Without a method, `average` gives the same weights, and can leave them unrounded.
    flags = [f"--output_dir={tmp_path}", "--dtype=float32", PICKLE]
    assert main(["average", str(run.folder), *flags]) == 0
    assert_has_values(tmp_path, wanted)


def test_the_hook_and_its_swaps_leave_training_as_it_is(run, tmp_path):
    launch(2, runs.entry, tmp_path, f"{run.flags} {RESHARDABLE} --save-interval {STEPS}")
    assert_same(Run(run.recipe, run.data, tmp_path).masters(STEPS), run.masters(STEPS))


def test_a_stopped_run_exports_and_resumes_bit_for_bit(run, tmp_path):
    flags = f"{run.flags} {run.recipe.resumed_format} {BEMA} --save-interval {STEPS}"
    launch(2, runs.entry, tmp_path, f"{flags} --exit-interval {STOP}")
    assert runs.record(tmp_path / "bema")["step"] == STOP
    # In mid-run there is no bema/, so the command derives the config from the saved arguments.
    hooks = (tmp_path / "bema").rename(tmp_path / "moved")
    folders.assert_exports(tmp_path, hooks, PICKLE)

    launch(2, runs.entry, tmp_path, flags)
    for root in (".", "megatron/bema"):
        assert_same(runs.weights(tmp_path / root), runs.weights(run.folder / root))
    assert runs.curves(tmp_path) == runs.curves(run.folder)


def test_a_resume_does_not_take_fp32_masters_for_remainders(data, tmp_path):
    flags = f"{data} {LAYERS} {TRAINING} {RESHARDABLE} --exit-interval 1"
    launch(1, runs.entry, tmp_path, flags)
    with pytest.raises(RankFailed, match=r"dtype == torch\.int16"):
        launch(1, runs.entry, tmp_path, f"{flags} {PRECISION_AWARE}")


def test_the_export_command_writes_what_the_hook_did(run):
    folders.assert_exports(run.folder, run.folder / "bema", PICKLE)


@pytest.mark.parametrize("weights", ["live", "standard", "power"])
def test_an_earlier_step_exports_the_oracles_weights(run, weights, tmp_path):
    export(run.folder, tmp_path, f"--step={STOP}", f"--weights={weights}", "--format=megatron")
    method = {"standard": "bema"}.get(weights, weights)
    wanted = oracle.average(run.trajectory()[: STOP + 1], method, gamma=GAMMA, **SETTINGS)
    assert_close(runs.weights(tmp_path), wanted, torch.bfloat16)


def test_another_gamma_is_exact_with_a_checkpoint_of_each_step(run, tmp_path):
    export(run.folder, tmp_path, "--gamma=1", "--format=megatron")
    wanted = oracle.average(run.trajectory(), "power", gamma=1, **SETTINGS)
    assert_close(runs.weights(tmp_path), wanted, torch.bfloat16)


def test_the_average_command_merges_the_fp32_masters(run, tmp_path):
    flags = PICKLE, "--method=mean", "--last=3", "--dtype=float32"
    folders.average(run.folder, tmp_path, *flags)
    last = [run.masters(step) for step in range(STEPS - 2, STEPS + 1)]
    mean = {name: np.mean([step[name] for step in last], 0, np.float64) for name in last[0]}
    assert_has_values(tmp_path, mean)
    assert type(loaded(tmp_path)).__name__ == run.recipe.model_class


def _evaluate(folder, flags):
    """Returns the first batch of Megatron's validation, its logits, and the model's classes."""
    from megatron.core.models.gpt import GPTModel

    forward, seen = GPTModel.forward, []

    def noting(model, **inputs):
        logits = forward(model, **inputs | {"labels": None})
        classes = {type(module).__name__ for module in model.modules()}
        seen.append((inputs["input_ids"].numpy(), logits.numpy(), classes))
        return forward(model, **inputs)

    GPTModel.forward = noting
    runs.entry(folder, f"{flags} --skip-train")
    return seen[0]


def test_megatron_loads_the_commands_export_and_has_transformers_logits(run, tmp_path):
    """On one rank and in fp32, so that a misplaced row cannot hide in bf16's rounding."""
    root = export(run.folder, tmp_path / "megatron", "--format=megatron")
    assert_same(runs.weights(root), runs.weights(run.folder / "megatron/bema"))
    flags = f"{run.data} {LAYERS} {run.recipe.model} --pretrained-checkpoint {root}"
    [(tokens, logits, classes)] = launch(1, _evaluate, tmp_path / "unused", flags)
    assert {"TELayerNormColumnParallelLinear", "TEDotProductAttention"} <= classes
    assert ("TEColumnParallelGroupedLinear" in classes) == ("--num-experts" in flags)

    model = loaded(run.folder / "bema").float()
    assert type(model).__name__ == run.recipe.model_class
    with torch.no_grad():
        np.testing.assert_allclose(model(torch.tensor(tokens)).logits, logits, atol=2e-5, rtol=0)
