"""Exact match of generated answers, against decoding one prompt and one token at a time."""

import json
import os
import signal
from decimal import Decimal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from scale_bema.data import DataConfig, load_data
from scale_bema.errors import ScaleBemaError
from scale_bema.hook.finish import HeldOut
from scale_bema.train.config import parse_config
from scale_bema.train.evaluation import final_answer
from tests.engines.deepspeed.launch import on_ranks
from tests.train import plain, runs
from tests.train.test_architectures import write_model
from tests.train.test_config import from_yaml

MARKER = ["--exact_match.answer_after", "####"]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("2+1=<<2+1=3>>3 bolts\n#### 3", 3),
        ("#### Step 1\n####$1,200.00.\r\nQuestion: 7", 1200),
        ("####\n -0.50 ", Decimal("-0.5")),
        ("#### 1,2", "1,2"),
        ("#### 18 or 19", "18 or 19"),
        ("#### Paris ", "Paris"),
        ("18", None),
        ("18 #### ", None),
    ],
)
def test_the_answer_after_a_marker(text, answer):
    assert final_answer(text, "####") == answer
    assert final_answer(text, "") == text.strip()


@pytest.mark.parametrize("marker", ["####", "#### ", "Answer:", "=", "A: [", "-"])
def test_a_marker_stays_text(marker, tmp_path):
    typed = parse_config(["--exact_match.answer_after", marker])
    for config in (typed, from_yaml(tmp_path, f"exact_match: {{answer_after: '{marker}'}}")):
        assert config.exact_match.on and config.exact_match.answer_after == marker


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--exact_match --engine megatron", "--exact_match needs --engine deepspeed"),
        ("--exact_match.tune", "needs --bema"),
        ("--exact_match.tune --bema --bema.tune false", "bema.tune left on"),
        ("--exact_match.batch_size 0", "exact_match.batch_size must be"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(ScaleBemaError, match=message):
        parse_config(flags.split())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def last_turns(path):
    from scale_bema.data.embedded import embedded_tokenizer
    from scale_bema.train.evaluation import AnswerReader

    tokenizer = embedded_tokenizer()
    data = load_data(DataConfig(train=str(path), eval=str(path), max_length=120), tokenizer)
    questions = AnswerReader(tokenizer, data.stop_ids, "").questions(data.eval)
    return [(tokenizer.decode(question.prompt), question.answer) for question in questions]


@pytest.mark.slow
def test_a_chat_is_asked_for_its_last_turn_unless_that_was_cut(tmp_path):
    chats = [["a", "b", "c", " d e "], ["f", "g " * 200]]
    roles = ["user", "assistant"] * 2
    rows = [[{"role": roles[n], "content": text} for n, text in enumerate(c)] for c in chats]
    path = write_rows(tmp_path / "chats.jsonl", [{"messages": row} for row in rows])
    (((prompt, answer),),) = on_ranks(1, last_turns, path)
    assert answer == "d e"
    assert "Assistant: b" in prompt and "User: c" in prompt and "d e" not in prompt


ROWS = [
    {
        "question": "-" * (n % 4) + "abcdefghijk"[n],
        "answer": f"{'so ' * (n % 4 == 1)}#### {n % 3 if n < 9 else 7}",
    }
    for n in range(11)
]
# With a space more, since a copy of a held-out example is not trained on.
TAUGHT = [row | {"answer": row["answer"].removeprefix("so ") + " "} for row in ROWS[:9]]
STEPS = 40
SCORING = ["--exact_match.max_new_tokens", 12, "--exact_match.batch_size", 2]


def plain_scores(path, folders):
    """For each model, whether each whole answer and each final answer is right."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, scores = AutoTokenizer.from_pretrained(folders[0]), []
    held_out = load_data(DataConfig(train=str(path), eval=str(path)), tokenizer).eval
    for folder in folders:
        model, whole, final = AutoModelForCausalLM.from_pretrained(folder), [], []
        for row, example in zip(ROWS, held_out, strict=True):
            tokens = [*map(int, example.tokens[: example.prompt_len])]
            for _ in range(12):
                token = model(torch.tensor([tokens])).logits[0, -1].argmax().item()
                if token == tokenizer.eos_token_id:
                    break
                tokens.append(token)
            text = tokenizer.decode(tokens[example.prompt_len :]).strip()
            whole.append(text == row["answer"])
            final.append("####" in text and text.split("####")[-1].strip() == row["answer"][-1])
        scores.append({"whole": whole, "final": final})
    return scores


@pytest.fixture(scope="module")
def learnt(inputs, tmp_path_factory):
    """A run that has learnt some of the answers, and its flags."""
    folder = tmp_path_factory.mktemp("answers")
    path = write_rows(folder / "rows.jsonl", ROWS)
    taught = write_rows(folder / "taught.jsonl", TAUGHT)
    argv = ["--model", inputs / "dropout", "--data.train", taught, "--data.eval", path]
    argv += ["--steps", STEPS, "--lr", 3e-2, "--micro_batch_size", 6, "--snapshot.enabled=false"]
    argv += ["--bema.method", "power", "--bema.gamma", 0.1, "--bema.tune_examples", 6]
    runs.run(2, [*argv, "--output_dir", folder / "run"])
    return folder / "run", argv, path


@pytest.mark.slow
def test_under_zero3_it_scores_and_tunes_and_changes_no_bit(learnt, tmp_path):
    unscored, argv, path = learnt
    argv = [*argv, "--output_dir", tmp_path, *MARKER, *SCORING, "--exact_match.tune"]
    plain.kill_in(STEPS - 5, [*argv, "--eval_every", STEPS - 10])
    runs.run(2, argv)
    runs.assert_same_weights(tmp_path / "model", unscored / "model")
    untuned = runs.export(tmp_path, tmp_path / "untuned", "--weights=power")
    runs.assert_same_weights(untuned, runs.export(unscored, tmp_path / "other", "--weights=power"))
    assert runs.curve(tmp_path, "train/loss") == runs.curve(unscored, "train/loss")

    folders = [tmp_path / "model", untuned, tmp_path / "bema"]
    live, power, tuned = (each["final"] for each in on_ranks(1, plain_scores, path, folders)[0])
    assert 0 < sum(live) < len(ROWS) and live != power
    for name, right in (("live", live), ("bema", power)):
        assert runs.curve(tmp_path, f"eval/{name}/exact_match")[STEPS] == sum(right) / len(ROWS)
    assert [*runs.curve(tmp_path, "eval/live/exact_match")] == [STEPS - 10, STEPS]

    def share(right, split):
        return pytest.approx(sum(right[row] for row in split) / len(split))

    splits = HeldOut(len(ROWS), score=None, selection_examples=6).splits()
    verdict = runs.record(tmp_path / "bema")["verdict"]
    assert (verdict["metric"], verdict["maximize"]) == ("exact_match", True)
    trials = dict(verdict["trials"])
    assert trials["the live weights"] == share(live, splits.selection)
    assert trials["the power average"] == share(power, splits.selection)
    assert trials[verdict["weights"]] == share(tuned, splits.selection)
    assert trials[verdict["rejected"] or verdict["weights"]] == max(trials.values())
    assert sum(tuned[row] - live[row] for row in splits.test) >= 0


@pytest.mark.slow
def test_whole_answers_under_autotp_of_a_run_that_is_over(learnt, tmp_path, capsys):
    unscored, argv, path = learnt
    autotp = ["--deepspeed_config", Path(__file__).with_name("autotp.json")]
    runs.run(2, [*argv, *autotp, *SCORING, "--resume_from", unscored, "--output_dir", tmp_path])
    assert "give --exact_match.answer_after '####'" in capsys.readouterr().out
    ((live,),) = on_ranks(1, plain_scores, path, [unscored / "model"])
    assert 0 < sum(live["whole"]) < sum(live["final"])
    assert runs.curve(tmp_path, "eval/live/exact_match") == {STEPS: sum(live["whole"]) / len(ROWS)}


def launch_and_signal_while_generating(argv):
    from scale_bema.train import evaluation

    greedy = evaluation.greedy

    def signalling(*arguments):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return greedy(*arguments)

    evaluation.greedy = signalling
    return runs.launch(argv)


@pytest.mark.slow
def test_lora_a_signal_the_last_position_and_nothing_to_score(inputs, tmp_path):
    on_ranks(1, write_model, "gpt2", tmp_path / "base")
    rows = [{"question": "q" * length, "answer": "a"} for length in (1019, 3, 3)]
    argv = runs.flags(inputs, tmp_path / "run", "--model", tmp_path / "base", "--steps", 1)
    argv += ["--lora", "--data.eval", write_rows(tmp_path / "long.jsonl", rows)]
    del argv[argv.index("--data.eval") : argv.index("--steps")]
    assert "has an answer after '####'" in runs.refusal(2, [*argv, *MARKER])
    assert on_ranks(2, launch_and_signal_while_generating, [*argv, *SCORING]) == [None, None]
    runs.run(2, [*argv, *SCORING])
    assert runs.curve(tmp_path / "run", "eval/live/exact_match") == {1: 0}
