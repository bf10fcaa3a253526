"""Packed or not, DeepSpeed trains what a plain loop does, on all kinds of model."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from scale_bema.data import Order
from scale_bema.errors import InputError
from scale_bema.train import resolve
from scale_bema.train.config import parse_config
from tests import ROOT, SAMPLES
from tests.engines.deepspeed.launch import on_ranks
from tests.ranks import RankFailed
from tests.train import runs
from tests.train.test_training import examples

STEPS, COEF = 2, 0.5
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
ATTENTION = {**SIZES, "num_attention_heads": 2}
LLAMA = {**ATTENTION, "intermediate_size": 24, "num_key_value_heads": 2}
MODELS = {
    "llama": LLAMA,
    "gemma2": {**LLAMA, "head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 1.5},
    "mistral": {**LLAMA, "sliding_window": 4},
    "mixtral": {**LLAMA, "num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {**LLAMA, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}


def write_model(kind, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    from scale_bema.data.embedded import embedded_tokenizer

    tokenizer = embedded_tokenizer()
    ids = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **ids, **MODELS[kind])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def plain_loop(kind, inputs, folder, coef):
    """Transformers' own losses, on each step as one padded batch. Leaves the weights in `plain`."""
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    write_model(kind, folder / "source")
    model = AutoModelForCausalLM.from_pretrained(folder / "source", attn_implementation="eager")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4, weight_decay=0)
    rows, curves = examples(inputs, "train"), {}
    for step in range(STEPS):
        batch = [rows[row] for row in Order(len(rows), 0).take(5 * step, 5)]
        tokens = pad_sequence([torch.tensor(list(map(int, e.tokens))) for e in batch], True, -100)
        prompts = torch.arange(tokens.shape[1]) < torch.tensor([[e.prompt_len] for e in batch])
        options = {"output_router_logits": True} if coef else {}
        output = model(tokens.clamp(min=0), attention_mask=(tokens >= 0).long(), **options)
        labels = tokens.masked_fill(prompts, -100)[:, 1:]
        found = {"loss": torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, labels)}
        found |= {"router_aux_loss": output.aux_loss} if coef else {}
        optimizer.zero_grad()
        (found["loss"] + coef * found.get("router_aux_loss", 0)).backward()
        found["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        for name, value in found.items():
            curves.setdefault(f"train/{name}", []).append(value.item())
    model.save_pretrained(folder / "plain")
    return curves


def watched_launch(argv, kill_at=None):
    """Returns what the model was given and how many logits it made, in chunks of 7 positions."""
    from scale_bema.batches import LogitChunk
    from scale_bema.data.embedded import embedded_tokenizer
    from scale_bema.train.backends import log_probs
    from scale_bema.train.backends.deepspeed.backend import DeepSpeedBackend

    log_probs.CPU_LOGITS = 7 * len(embedded_tokenizer())
    seen, step, check = (
        {"steps": [], "chunks": []},
        DeepSpeedBackend.train_step,
        LogitChunk.__init__,
    )

    def train_step(backend, batch, *more):
        seen["steps"].append([(type(micro).__name__, *micro.tokens.shape) for micro in batch])
        seen["attention"] = backend.adapter.exported_model.config._attn_implementation
        if len(seen["steps"]) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(backend, batch, *more)

    def chunk(self, logits, targets):
        seen["chunks"].append(len(logits))
        check(self, logits, targets)

    DeepSpeedBackend.train_step, LogitChunk.__init__ = train_step, chunk
    assert not isinstance(result := runs.launch(argv), Exception), result
    return seen


def kinds(seen):
    return {kind for step in seen["steps"] for kind, _, _ in step}


def assert_matches_plain_loop(kind, inputs, folder, *more, coef=0.0):
    (curves,) = on_ranks(1, plain_loop, kind, inputs, folder, coef)
    argv = runs.flags(inputs, folder / "run", "--model", folder / "source", "--steps", STEPS, *more)
    seen = on_ranks(2, watched_launch, argv)
    for tag, values in curves.items():
        assert list(runs.curve(folder / "run", tag).values()) == pytest.approx(values, rel=1e-4)
    runs.assert_same_weights(folder / "run/model", folder / "plain", tolerance=5e-5)
    assert all(max(rank["chunks"]) == 7 for rank in seen)
    return seen[0]


OFFLOAD = ["--deepspeed_config", ROOT / "configs/deepspeed/zero3_offload.json"]
AUTOTP = ["--deepspeed_config", Path(__file__).with_name("autotp.json")]
ONE_PASS = ["--micro_batch_size", 3]
"""DeepSpeed then expects one micro-batch a step, and a small budget gives it more."""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "more", "attention"),
    [
        ("llama", [*ONE_PASS, "--zero_stage", 2, "--max_tokens_per_micro_batch", 9], "sdpa"),
        ("llama", AUTOTP, "sdpa"),
        ("mistral", [*ONE_PASS, *OFFLOAD, "--max_tokens_per_micro_batch", 50], "sdpa"),
        ("gemma2", ["--activation_checkpointing", "--attn_implementation", "eager"], "eager"),
    ],
    ids=["one-example-a-row", "autotp-untied-head", "window-offload", "capped"],
)
def test_packed(kind, more, attention, inputs, tmp_path, capsys):
    seen = assert_matches_plain_loop(kind, inputs, tmp_path, *more)
    assert kinds(seen) == {"PackedBatch"} and seen["attention"] == attention
    assert "unpacked" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_model_that_cannot_be_packed_runs_unpacked_unless_that_was_asked(
    inputs, tmp_path, capsys
):
    seen = assert_matches_plain_loop("lfm2", inputs, tmp_path, "--zero_stage", 1)
    assert kinds(seen) == {"MicroBatch"}
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.count("This model runs unpacked") == 1 and "it has conv layers" in printed
    assert "packing: false" in (tmp_path / "run/config.yaml").read_text()
    argv = runs.flags(inputs, tmp_path / "asked", "--model", tmp_path / "source", "--packing")
    assert "cannot be packed, because it has conv layers" in runs.refusal(1, argv)


@pytest.mark.slow
@pytest.mark.parametrize("more", [["--packing", "false"], ONE_PASS], ids=["unpacked", "packed"])
def test_the_routers_loss_is_that_of_the_whole_batch(more, inputs, tmp_path, capsys):
    more = [*more, "--router_aux_loss_coef", COEF, "--activation_checkpointing"]
    assert_matches_plain_loop("mixtral", inputs, tmp_path, *more, coef=COEF)
    assert "load-balancing" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_killed_run_goes_on_with_its_batching_and_changes_no_bit(inputs, tmp_path, capsys):
    on_ranks(1, write_model, "mixtral", tmp_path / "source")
    model = ["--model", tmp_path / "source", "--steps", 3, "--attn_implementation", "eager"]
    model += ["--save_every", 1, "--async_save", "false"]
    coef, budget = ["--router_aux_loss_coef", COEF], ["--max_tokens_per_micro_batch", 45]
    whole, cut = (runs.flags(inputs, tmp_path / name, *model) for name in ("whole", "cut"))
    expected = on_ranks(2, watched_launch, [*whole, *coef, *budget])[0]["steps"]
    assert max(width for step in expected for _, _, width in step) <= 45
    with pytest.raises(RankFailed):
        on_ranks(2, watched_launch, [*cut, *coef, *budget], 2)
    assert "router_aux_loss_coef was 0.5 and is now None" in runs.refusal(1, cut)
    assert on_ranks(2, watched_launch, [*cut, *coef])[0]["steps"] == expected[1:]
    runs.assert_same_weights(tmp_path / "cut/model", tmp_path / "whole/model")

    runs.run(1, runs.flags(inputs, tmp_path / "off", *model, "--steps", 1))
    assert "without its router's load-balancing loss" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_a_run_of_the_first_release_stays_unpacked_until_it_is_told_otherwise(tmp_path):
    copy = shutil.copytree(SAMPLES / "run-v1", tmp_path / "copy")
    argv = ["--config", "run/config.yaml", "--exit_after_steps", 1]
    assert kinds(on_ranks(1, launch_in, copy, argv)[0]) == {"MicroBatch"}
    assert kinds(on_ranks(1, launch_in, copy, [*argv, "--packing"])[0]) == {"PackedBatch"}
    runs.assert_same_weights(copy / "run/bema", copy / "bema-at-6", tolerance=1e-5)


def launch_in(folder, argv):
    os.chdir(folder)
    return watched_launch(argv)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--attn_implementation", "flash"], "attn_implementation 'flash'"),
        (["--attn_implementation", "flash_attention_2"], "attn_implementation 'flash_attention_2'"),
        (["--router_aux_loss_coef", 0.1], "this llama model does not report"),
    ],
)
def test_what_the_model_lacks_is_refused_on_all_ranks(more, message, inputs, tmp_path):
    assert message in runs.refusal(2, runs.flags(inputs, tmp_path, *more))


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--max_tokens_per_micro_batch 0", "from 1 to"),
        ("--max_tokens_per_micro_batch 64 --packing false", "needs packing"),
        ("--router_aux_loss_coef -1", "from 0 to"),
        ("--router_aux_loss_coef .nan", "from 0 to"),
        ("--engine megatron --attn_implementation eager", "a setting of --engine deepspeed"),
    ],
)
def test_a_bad_value_is_named(argv, message):
    with pytest.raises(InputError, match=message):
        resolve.resolve(parse_config(argv.split()), 1, None)
