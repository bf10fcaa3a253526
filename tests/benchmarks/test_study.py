"""The study's scores and arithmetic, against values worked out by hand."""

import math

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.study import data, figure, tables, training
from benchmarks.study.cache import Cache
from benchmarks.study.measure import measure, winner
from benchmarks.study.results import GAMMAS, Cell
from benchmarks.study.tasks import Task
from scale_bema.averaging.average_set import Choice
from scale_bema.batches import Example
from scale_bema.hook.tuning import Trial


def tiny_model(vocabulary=13):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": None}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=vocabulary, num_hidden_layers=1, **shape, **ends)
    ).eval()


def run(live, bema=0.0, power=0.0, tuned=0.0):
    losses = {"live": live, "BEMA": live + bema}
    for gamma in GAMMAS:
        losses |= {f"power {gamma}": live + power, f"tuned {gamma}": live + tuned}
    return {"loss": losses}


def constant_cell(**changes):
    """A real decay gains 0.08 and 0.12 on the two seeds, and a cooldown 0.16 on both."""
    runs = [run(2.0, **changes), run(3.0, **changes)]
    return Cell("task", "constant", 1e-3, runs, [run(1.92), run(2.88)], [1.84, 2.84])


@pytest.mark.parametrize(
    ("changes", "misses"),
    [
        ({"tuned": -0.086, "power": 0.004}, []),
        ({"tuned": -0.084}, ["2a"]),
        ({"tuned": -0.09, "bema": -0.091}, ["2b"]),
        ({"tuned": -0.09, "power": 0.006}, ["3"]),
        ({"tuned": 0.006, "bema": 0.5}, ["1", "2a"]),
    ],
)
def test_each_target_can_be_missed(changes, misses):
    assert constant_cell(**changes).misses(7) == misses


def test_a_decaying_run_is_held_only_to_the_live_weights():
    assert Cell("task", "decay", 1e-3, [run(2.0, bema=-0.1, tuned=0.004)]).misses(7) == []


def test_a_row_and_the_figure_pair_each_seed_with_itself(tmp_path):
    cell = constant_cell(bema=0.3, power=-0.05, tuned=-0.08)
    assert tables.losses([cell], 7).splitlines()[-1] == (
        "| task, constant | 2.500 | +0.300 ± 0.000 | −0.050 ± 0.000 | −0.080 ± 0.000 | 2a |"
    )
    assert tables.decays([cell], 7).endswith("| −0.100 ± 0.028 | 80% | −0.160 ± 0.000 | 50% |")
    figure.draw([cell], 7, tmp_path / "study.png")
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


def test_another_power_average_cannot_win_and_the_earlier_trial_wins_a_tie():
    choices = [Choice("live"), Choice("ema"), Choice(average="g3"), Choice(average="g7")]
    trials = [Trial(c, score, None) for c, score in zip(choices, (3, 2, 1, 2), strict=True)]
    assert winner(trials, "g3") == choices[2]
    assert winner(trials, "g7") == choices[1]


@pytest.mark.parametrize(
    ("schedule", "middle", "last"),
    [("constant", 1, 1), ("decay", 50 / 95, 1 / 95), ("cooldown", 1, 1 / 20)],
)
def test_the_rates_of_a_hundred_steps(schedule, middle, last):
    scheduler = training.new_scheduler(training.adamw(tiny_model(), 1.0), schedule, 100)
    assert [*map(scheduler.lr_lambdas[0], (1, 5, 50, 99))] == pytest.approx([0.2, 1, middle, last])


def test_sums_are_right_and_distinct():
    texts = {"".join(data.SUM_ALPHABET[t] for t in e.tokens) for e in data.sums(1000, 500)}
    assert len(texts) == 500
    assert all(int(text[:3]) + int(text[4:7]) == int(text[:7:-1]) for text in texts)


def test_the_loss_counts_response_tokens_alone_whatever_the_padding():
    model, examples = tiny_model(), [Example([1, 2, 3, 4, 5, 6], 2), Example([7, 8, 9], 2)]
    surprises = [
        -model(torch.tensor([e.tokens[:end]])).logits[0, -1].log_softmax(0)[e.tokens[end]].item()
        for e in examples
        for end in range(e.prompt_len, len(e.tokens))
    ]
    assert training.loss(model, examples) == pytest.approx(sum(surprises) / 5, abs=1e-5)


def test_a_coin_gets_a_quarter_of_two_token_answers_right():
    model = tiny_model(vocabulary=2)
    torch.nn.init.zeros_(model.lm_head.weight)
    examples = [Example([1, 0, 0], 1)] * 2000
    assert training.loss(model, examples) == pytest.approx(math.log(2))
    assert training.accuracy(model, examples) == pytest.approx(0.25, abs=0.03)


def test_a_run_reports_the_live_loss_of_plain_torch_on_examples_that_did_not_choose():
    sums = data.sums(100, 64)
    task = Task("sums", tiny_model, sums[16:], sums[:16], 12, 4, [1e-2], sampled=True)
    result = measure(task, 1e-2, "constant", seed=0)
    assert result["loss"]["live"] == pytest.approx(task.live_loss(1e-2, "constant", 0, sums[:12]))
    assert len({result["loss"][f"power {gamma}"] for gamma in GAMMAS}) == len(GAMMAS)


def test_a_result_is_computed_again_only_for_other_settings(tmp_path):
    results = iter("ab")
    got = [Cache(tmp_path).get("run", {"steps": n}, lambda: next(results)) for n in (1, 1, 2)]
    assert got == ["a", "a", "b"]
