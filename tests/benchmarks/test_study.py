"""The study's scores and arithmetic, against values worked out by hand."""

import math

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.study import data, results, training
from benchmarks.study.measure import measure
from benchmarks.study.results import Cell
from benchmarks.study.tasks import Cache, Task
from scale_bema.batches import Example


def tiny_model(vocabulary=13):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": None}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=vocabulary, num_hidden_layers=1, **shape, **ends)
    ).eval()


def run(live, standard=0.0, power=0.0, auto=0.0):
    changes = {"live": 0, "standard": standard, "power": power, "auto": auto}
    return {"loss": {name: live + change for name, change in changes.items()}}


def constant_cell(**changes):
    """A real decay gains 0.08 and 0.12 on the two seeds, and a cooldown 0.16 on both."""
    runs = [run(2.0, **changes), run(3.0, **changes)]
    return Cell("task", "constant", 1e-3, runs, [run(1.92), run(2.88)], [1.84, 2.84])


@pytest.mark.parametrize(
    ("changes", "misses"),
    [
        ({"auto": -0.137}, []),
        ({"auto": -0.135}, ["cooldown"]),
        ({"auto": -0.14, "standard": -0.141}, ["standard"]),
        ({"auto": 0.006, "standard": 0.5}, ["live", "cooldown"]),
    ],
)
def test_each_target_can_be_missed(changes, misses):
    assert constant_cell(**changes).misses() == misses


def test_a_decaying_run_has_no_cooldown_to_match():
    assert Cell("task", "decay", 1e-3, [run(2.0, standard=0.1, auto=0.004)]).misses() == []


def test_a_row_and_the_figure_pair_each_seed_with_itself(tmp_path):
    cell = constant_cell(standard=0.3, power=-0.05, auto=-0.08)
    assert results.loss_table([cell]).splitlines()[-1] == (
        "| task, constant | 2.500 | +0.300 ± 0.000 | −0.050 ± 0.000 | −0.080 ± 0.000 | cooldown |"
    )
    assert results.decay_table([cell]).endswith("| −0.160 ± 0.000 | 50% | −0.100 ± 0.028 | 80% |")
    results.draw_figure([cell], tmp_path / "study.png")
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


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


def test_a_run_reports_the_live_loss_of_plain_torch_on_the_test_split():
    sums = data.sums(100, 64)
    task = Task("sums", tiny_model, sums[16:], sums[:16], 12, 4, [1e-2], sampled=True)
    result = measure(task, 1e-2, "constant", seed=0)
    plain = task.live_loss(1e-2, "constant", 0, task.test_split())
    assert len(task.test_split()) == 12 and result["loss"]["live"] == pytest.approx(plain)
    assert result["loss"]["auto"] <= result["loss"]["live"]


def test_a_result_is_computed_again_only_for_other_settings(tmp_path):
    answers = iter("ab")
    got = [Cache(tmp_path).get("run", {"steps": n}, lambda: next(answers)) for n in (1, 1, 2)]
    assert got == ["a", "a", "b"]
