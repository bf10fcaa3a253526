"""`pretrain_gpt` on Megatron's real `pretrain`: its numbers, ours, and the run's folder."""

import re

import numpy as np
import pytest
import torch

from scale_bema.report.summary import read_run
from tests import oracle
from tests.contract.suite import assert_same
from tests.engines.megatron.launch import launch
from tests.integrations.megatron_lm import runs
from tests.integrations.megatron_lm.runs import BEMA, NO_DROPOUT, STEPS, pretrain, weights

pytestmark = [pytest.mark.slow, runs.needs_entry]

LAYOUTS = {
    "experts": (2, f"{runs.EXPERTS} --use-distributed-optimizer"),
    "tp2-pp2": (4, runs.TP_PP),
    "virtual": (
        2,
        "--num-layers 4 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_average_is_the_oracles_and_the_run_is_megatrons_own(layout, data, tmp_path, capsys):
    ranks, flags = LAYOUTS[layout]
    flags += " --eval-iters 20"  # on fewer, the lead of the fit may be noise
    ours, plain = tmp_path / "ours", tmp_path / "plain"
    pretrain(plain, f"{data} {flags} --save-interval {STEPS}", ranks)
    steps, validations = numbers = runs.megatrons_numbers(capsys.readouterr().out)
    pretrain(ours, f"{data} {flags} {BEMA}", ranks)
    log = capsys.readouterr().out

    # Dropout is on, so this covers the random streams as well as the data's position.
    assert (len(steps), len(validations)) == (STEPS, 4)
    assert runs.megatrons_numbers(log) == numbers
    assert_same(weights(ours), weights(plain))
    megatrons = {"latest_checkpointed_iteration.txt", "latest_train_state.pt", "iter_0000008"}
    assert {path.name for path in plain.iterdir()} == megatrons

    average, live = runs.expected(ours), weights(ours)
    # No optimizer steps a router's bias, so an export has the live one.
    biases = {name: value for name, value in live.items() if name.endswith("expert_bias")}
    assert [bias.any() for bias in biases.values()] == [True] * (layout == "experts")
    assert runs.record(ours / "bema")["weights"] == "mix"
    runs.assert_ships(ours, average | biases)
    assert (ours / "bema/config.json").exists() == (layout != "experts")
    assert ("Exports will have Megatron's names" in log) == (layout == "experts")

    rows = runs.rows(ours)
    printed = [float(re.search(r"lm loss: (\S+)", step)[1]) for step in steps]
    assert [row["train/loss"] for row in rows] == pytest.approx(printed, rel=1e-6)
    logged = [row["eval/live/loss"] for row in rows if "eval/live/loss" in row]
    assert logged == pytest.approx([float(loss) for _, loss in validations[:2]], rel=1e-6)


def _entry_with_batches(folder, flags):
    """Returns the tokens and labels of each forward pass that was made without gradients."""
    from megatron.core.models.gpt import GPTModel

    forward, seen = GPTModel.forward, []

    def noting(model, *args, **inputs):
        if not model.training:
            seen.append((inputs["input_ids"].clone(), inputs["labels"].clone()))
        return forward(model, *args, **inputs)

    GPTModel.forward = noting
    runs.entry(folder, flags)
    return [(tokens.numpy(), labels.numpy()) for tokens, labels in seen]


def _loss_under_transformers(folder, tokens, labels):
    from transformers import LlamaForCausalLM

    logits = LlamaForCausalLM.from_pretrained(folder)(torch.tensor(tokens)).logits
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), torch.tensor(labels)).item()


def test_the_folder_has_what_the_trainers_has(data, tmp_path):
    folder, extra = tmp_path / "my run", "--bema-extra slow update-freq=3 method=ema"
    flags = f"{data} {BEMA} {extra} --bema-snapshot --bema-offload theta0 --eval-interval {STEPS}"
    flags += f" --tensorboard-dir '{folder}/tensorboard'"
    seen = launch(2, _entry_with_batches, folder, flags)

    *_, last = rows = runs.rows(folder)
    names = ["live", "bema", "slow/bema"]
    assert {tag for tag in last if "/" in tag} == {
        *(f"eval/{name}/loss" for name in names),
        *("train/loss", "train/lr", "train/grad_norm", "bema/alpha", "bema/beta", "bema/seconds"),
        *("perf/tokens_per_second", "perf/peak_memory_gib"),
    }
    wsd = [0, 0.01, 0.02, 0.02, 0.02, 0.016, 0.012, 0.008]
    assert [row["train/lr"] for row in rows] == pytest.approx(wsd)

    # Megatron's validation takes two micro-batches on each rank. Each average gets the same.
    # Of its validation after training, one then goes to each trial, and the other to the test.
    verdict = runs.record(folder / "bema")["verdict"]
    for passes in seen:
        np.testing.assert_array_equal(passes[2:6], passes[:2] * 2)
        selection, test = passes[6:8] if np.array_equal(passes[8], passes[6]) else passes[7:5:-1]
        assert not np.array_equal(selection, test)
        tuning = [selection] * len(verdict["trials"]) + [test] * 3
        np.testing.assert_array_equal(passes[8:-2], tuning)
    for place, stated in [
        (8, dict(verdict["trials"])[verdict["weights"]]),
        (-3, verdict["test"]["score"]),
    ]:
        tokens, labels = map(np.concatenate, zip(seen[0][place], seen[1][place], strict=True))
        np.testing.assert_array_equal(tokens[:, 1:], labels[:, :-1])
        [loss] = launch(1, _loss_under_transformers, folder / "bema", tokens, labels)
        assert loss == pytest.approx(stated, rel=1e-5)
    assert verdict["weights"] == min(verdict["trials"], key=lambda trial: trial[1])[0]
    assert (verdict["selection_examples"], verdict["test"]["examples"]) == (4, 4)

    assert len([*(folder / "code").iterdir()]) == 1
    assert b"eval/bema/loss" in next((folder / "tensorboard").iterdir()).read_bytes()
    assert read_run(folder, "run").status == f"Finished at step {STEPS} of {STEPS}."


def test_without_validation_it_ships_the_power_average(data, tmp_path, capsys):
    flags = "--eval-iters 0 --iterations-to-skip 3 --no-bema-hf-export --bema-gamma 2"
    pretrain(tmp_path, f"{data} {BEMA} {flags}", 1)
    assert f"Ship {tmp_path / 'bema'}\nIt holds the power average" in capsys.readouterr().out
    applied = [weights(tmp_path, step) for step in (1, 2, 4, 5, 6, 7, 8)]
    runs.assert_ships(tmp_path, oracle.power(applied, gamma=2))
    assert read_run(tmp_path, "run").status == f"Finished at step {STEPS} of {STEPS}."


def test_a_scripts_own_metrics_are_left_alone(data, tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text(own := '{"step": 5, "mine": 1}\n')
    pretrain(tmp_path, f"{data} {BEMA} --exit-interval 1", 1)
    assert "another logger's metrics" in capsys.readouterr().out
    assert (tmp_path / "metrics.jsonl").read_text() == own
    assert (tmp_path / "bema/config.json").is_file()


def test_megatron_alone_measures_the_same_losses_on_whole_validation_sets(data, tmp_path, capsys):
    one, three = data.split()[2:5:2]
    flags = f"--train-data-path {one} --valid-data-path {one} {three} {NO_DROPOUT}"
    flags += " --multiple-validation-sets --full-validation --validation-set-names one three"
    flags += " --eval-interval 100 --micro-batch-size 1 --global-batch-size 1 --train-iters 5"
    flags += " --seq-length 128 --max-position-embeddings 128"
    pretrain(tmp_path, f"{flags} {BEMA} --bema-method power --bema-gamma 1 --no-bema-tune", 1)
    capsys.readouterr()
    flags += f" --pretrained-checkpoint {tmp_path}/megatron/bema --skip-train"
    pretrain(tmp_path / "unused", flags, 1)
    found = re.findall(r"validation-(\w+) loss .* lm loss value: (\S+)", capsys.readouterr().out)
    last = runs.rows(tmp_path)[-1]
    assert [name for name, _ in found] == ["one", "three"]
    for name, loss in found:
        assert last[f"eval-{name}/bema/loss"] == pytest.approx(float(loss), rel=1e-6)
        assert last[f"eval-{name}/live/loss"] != pytest.approx(float(loss), rel=1e-4)


def _entry_with_boundaries(folder, flags):
    """Only Transformer Engine's attention takes boundaries, so the model gets none here."""
    from megatron.core.models.gpt import GPTModel

    forward, seen = GPTModel.forward, []

    def noting(model, packed_seq_params, **inputs):
        seen.append(
            (inputs["input_ids"].flatten().tolist(), packed_seq_params.cu_seqlens_q.tolist())
        )
        return forward(model, **inputs)

    GPTModel.forward = noting
    runs.entry(folder, flags)
    return seen


def test_the_model_is_told_where_packed_documents_end(data, tmp_path):
    flags = f"{data} {BEMA} --dataloader-inter-document-masking --micro-batch-size 1"
    flags += " --global-batch-size 1 --eval-iters 1 --save-interval 100"
    [seen] = launch(1, _entry_with_boundaries, tmp_path, flags)
    for tokens, boundaries in seen:
        ends = {place + 1 for place, token in enumerate(tokens) if token == runs.VOCAB - 1}
        assert set(boundaries) == {0, *ends, len(tokens)}
    assert any(len(set(boundaries)) > 2 for _, boundaries in seen)
