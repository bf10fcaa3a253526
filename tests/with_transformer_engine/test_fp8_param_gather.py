"""`pretrain_gpt --fp8-param-gather`, with Transformer Engine's own FP8 tensors and their casts."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests import oracle
from tests.contract.suite import assert_close, assert_same
from tests.integrations.megatron_lm import runs
from tests.integrations.megatron_lm.runs import SETTINGS, STEPS
from tests.posthoc import folders
from tests.posthoc.sharded import PICKLE
from tests.ranks import RankFailed
from tests.with_transformer_engine import test_pretrain
from tests.with_transformer_engine.test_pretrain import RESHARDABLE, Recipe, Run, launch

pytestmark = test_pretrain.pytestmark

FP8 = "--fp8-format hybrid --fp8-param-gather"
OVERLAP = "--overlap-grad-reduce --overlap-param-gather"
BEMA = f"{runs.BEMA} --bema-gamma 3 --no-bema-tune"
RECIPES = {
    # That of Megatron-LM's Llama 3 example. With so short a history, the scale moves at each step.
    "delayed": Recipe(
        "LlamaForCausalLM",
        "",
        f"{FP8} --fp8-amax-history-len 2 --fp8-amax-compute-algo max {OVERLAP}",
    ),
    "tensorwise": Recipe("LlamaForCausalLM", "", f"{FP8} --fp8-recipe tensorwise"),
    "blockwise": Recipe(
        "Qwen3MoeForCausalLM",
        test_pretrain.RECIPES["experts"].model,
        f"{FP8} --fp8-recipe blockwise {OVERLAP} --expert-model-parallel-size 2",
    ),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_masters_are_averaged_and_swaps_leave_no_trace(recipe, data, tmp_path):
    plain, run = (Run(RECIPES[recipe], data, tmp_path / name) for name in ("plain", "averaged"))
    # A delayed scale is state, so that recipe also goes through a resume.
    for stop in ("--exit-interval 5", "") if recipe == "delayed" else ("",):
        flags = f"{run.flags} {RESHARDABLE} {stop}"
        launch(2, runs.entry, plain.folder, f"{flags} --save-interval {STEPS}")
        launch(2, runs.entry, run.folder, f"{flags} {BEMA}")
    assert_same(run.masters(STEPS), plain.masters(STEPS))
    assert_same(runs.weights(run.folder), runs.weights(plain.folder))

    wanted = oracle.average(run.trajectory(), "power", gamma=3, **SETTINGS)
    folders.assert_exports(run.folder, run.folder / "bema", PICKLE)
    test_pretrain.export(run.folder, tmp_path / "again", "--format=megatron")
    assert_close(runs.weights(tmp_path / "again"), wanted, torch.bfloat16)

    # This checkpoint is written inside a swap, so it has what an evaluation sees: 3 bits of each.
    swapped, live = runs.weights(run.folder / "megatron/bema"), runs.weights(run.folder)
    for name, values in wanted.items():
        error, lag = (np.linalg.norm(each[name] - values) for each in (swapped, live))
        assert error < 0.04 * np.linalg.norm(values) and error < lag, name


def test_a_checkpoint_is_evaluated_and_resumed_without_its_optimizer(data, tmp_path, capsys):
    flags = f"{Run(RECIPES['tensorwise'], data, tmp_path).flags} {BEMA} --save-interval 5"
    launch(1, runs.entry, tmp_path, f"{flags} --exit-interval 5")
    with pytest.raises(RankFailed, match=r"without training\. Drop --fp8-param-gather"):
        launch(1, runs.entry, tmp_path, f"{flags} --skip-train")
    launch(1, runs.entry, tmp_path, f"{flags.replace('--fp8-param-gather', '')} --skip-train")
    assert "BEMA validation loss at iteration 5" in capsys.readouterr().out
    launch(1, runs.entry, tmp_path, f"{flags} --no-load-optim")
    assert runs.record(tmp_path / "bema")["step"] == STEPS


def _start_without(target, folder, flags):
    with patch(target):
        runs.entry(folder, flags)


@pytest.mark.parametrize(
    ("target", "flags", "cause"),
    [
        ("megatron.core.optimizer.distrib_optimizer.quantize_param_shard", "", "did not reach"),
        ("scale_bema.engines.megatron.fp8_weights.FP8Weights.restore", "", "did not restore"),
        ("megatron.training.training.train", test_pretrain.PRECISION_AWARE, "precision-aware"),
    ],
)
def test_a_job_that_cannot_swap_stops_before_its_first_step(target, flags, cause, data, tmp_path):
    flags = f"{Run(RECIPES['delayed'], data, tmp_path).flags} {BEMA} {flags}"
    with pytest.raises(RankFailed, match=f"error: .*{cause}.* Drop --fp8-param-gather"):
        launch(1, _start_without, target, tmp_path, flags)
    assert not any(tmp_path.glob("iter_*"))
