"""Running the trainer on forked ranks, and reading what it leaves."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from scale_bema.averaging.average_set import Choice
from scale_bema.cli.main import main
from scale_bema.errors import ScaleBemaError
from tests.engines.deepspeed.launch import on_ranks

BEMA = ["--bema.update_freq", 2, "--bema.update_after", 2]
STANDARD = ["--bema.method", "bema", "--bema.tune", "false"]
WORDS = ["shard", "rank", "step", "mean", "lag", "bias", "loss"]


def write_sums(path, count, start=0):
    """Prompts and responses whose lengths differ widely."""
    rows = [
        {"question": f"Say {WORDS[n % 7]} {n}", "answer": " ".join([WORDS[n % 7]] * (1 + n % 5))}
        for n in range(start, start + count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def small_model(folder, **settings):
    """A pretrained folder with one narrow layer, so that a step takes milliseconds."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    from scale_bema.data.embedded import embedded_tokenizer

    tokenizer = embedded_tokenizer()
    sizes = {"hidden_size": 20, "intermediate_size": 26, "num_hidden_layers": 1}
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        num_attention_heads=2,
        tie_word_embeddings=True,
        **sizes,
        **settings,
    )
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.max_new_tokens = 17
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def flags(inputs, folder, *more, adam=True):
    """Another optimizer would refuse Adam's setting."""
    return [
        *("--model", inputs / "model", "--output_dir", folder, "--snapshot.enabled", "false"),
        *("--data.train", inputs / "train.jsonl"),
        *(() if "--data.eval" in more else ("--data.eval", inputs / "test.jsonl")),  # they add up
        *("--steps", 6, "--global_batch_size", 5, "--lr", 1e-2),
        *(("--adam_eps", 1e-4) if adam else ()),
        *more,
    ]


def launch(argv, cwd="."):
    """On a rank: one launch of the trainer. Returns its losses, or the error that it raised."""
    from scale_bema.train.config import parse_config
    from scale_bema.train.preemption import StopSignals
    from scale_bema.train.trainer import train

    os.chdir(cwd)
    try:
        with StopSignals() as signals:
            return train(parse_config([str(word) for word in argv]), signals)
    except ScaleBemaError as error:
        return error


def run(world_size, argv, cwd="."):
    results = on_ranks(world_size, launch, argv, cwd)
    assert not isinstance(results[0], Exception), results[0]
    assert all(result == results[0] for result in results)
    return results[0]


def refusal(world_size, argv, launch=launch):
    """The message of an error that every rank must raise."""
    errors = on_ranks(world_size, launch, argv)
    assert all(isinstance(error, ScaleBemaError) for error in errors), errors
    assert len({str(error) for error in errors}) == 1
    return str(errors[0])


def weights(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def record(folder):
    return json.loads((folder / "scale_bema.json").read_text())


def export(run, folder, *more):
    assert main([*map(str, ("export", run, "--output_dir", folder, *more))]) == 0
    return folder


def assert_weights(folder, expected, tolerance=1e-5):
    """`expected` has the oracle's arrays."""
    expected = {name: torch.as_tensor(values) for name, values in expected.items()}
    torch.testing.assert_close(weights(folder), expected, rtol=0, atol=tolerance, check_dtype=False)


def curve(folder, tag):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    points = [(row["step"], row[tag]) for row in rows if tag in row]
    assert len(dict(points)) == len(points), "a step was logged twice"
    return dict(points)


def assert_same_weights(actual, expected, tolerance=0.0):
    assert weights(expected)
    torch.testing.assert_close(weights(actual), weights(expected), rtol=0, atol=tolerance)


def cut_at(step, whole, folder):
    """What `whole` would have left, had it been killed just before its next checkpoint."""
    shutil.copytree(whole, folder, ignore=lambda at, _: ["bema", "model"] * (at == str(whole)))
    for later in range(step + 1, 7):
        shutil.rmtree(folder / f"checkpoints/step-{later:08d}")
    return folder


def saved_steps(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def assert_same_run(actual, expected, tolerance=0.0):
    assert_same_weights(actual / "model", expected / "model", tolerance)
    for tag in ("train/loss", "eval/bema/loss"):
        assert curve(actual, tag) == pytest.approx(curve(expected, tag), abs=tolerance, rel=0)
    if not tolerance:
        assert_same_weights(actual / "bema", expected / "bema")
        assert record(actual / "bema") == record(expected / "bema")
        return

    # Rounding may move the fit, so the same mix is read from both runs.
    from scale_bema.posthoc.export import Wanted, export_checkpoint
    from scale_bema.posthoc.output import Options

    with tempfile.TemporaryDirectory() as folder:
        mix = Choice.from_json(record(expected / "bema"))
        export_checkpoint(
            max(actual.glob("checkpoints/step-*")), Path(folder), Wanted(mix), Options()
        )
        assert_same_weights(Path(folder), expected / "bema", tolerance)
