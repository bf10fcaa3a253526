"""The trainer against a plain PyTorch loop that takes one example at a time."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from scale_bema.data import Order
from scale_bema.hook.finish import HeldOut
from tests import ROOT, oracle
from tests.engines.deepspeed.launch import on_ranks
from tests.train import runs

CONFIGS = ROOT / "configs" / "deepspeed"
SETTINGS = ["--bema.update_freq", 2, "--weight_decay", 0.1, "--clip_grad", 0.5]
SCHEDULE = ["--lr_warmup_iters", 2, "--lr_decay_style", "linear"]
RATES = [0.005, 0.01, 0.01, 0.0075, 0.005, 0.0025]


def examples(inputs, name):
    from transformers import AutoTokenizer

    from scale_bema.data import DataConfig, load_data

    config = DataConfig(train=str(inputs / "train.jsonl"), eval=str(inputs / "test.jsonl"))
    return getattr(load_data(config, AutoTokenizer.from_pretrained(inputs / "model")), name)


def mean_loss(model, rows):
    total = count = 0
    for row in rows:
        tokens = torch.as_tensor(np.array(row.tokens), dtype=torch.long)
        log_probs = model(tokens[None]).logits[0].log_softmax(-1)
        for position in range(row.prompt_len, len(tokens)):
            total, count = total - log_probs[position - 1, tokens[position]], count + 1
    return total / count


def plain_loop(inputs):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(inputs / "model")
    rows = examples(inputs, "train")
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-4)
    losses, trajectory = [], []
    for step, rate in enumerate([*RATES, None]):
        trajectory.append({n: p.detach().numpy().copy() for n, p in model.named_parameters()})
        if rate is None:
            return losses, trajectory
        for group in optimizer.param_groups:
            group["lr"] = rate
        loss = mean_loss(model, [rows[row] for row in Order(len(rows), 0).take(5 * step, 5)])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
    return None


def load_and_evaluate(inputs, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.max_new_tokens == 17
    assert AutoTokenizer.from_pretrained(folder).encode("ab")
    return mean_loss(model, examples(inputs, "eval")).item(), model.dtype


def losses_of(inputs, scored):
    """For each pair of weights and numbers of held-out examples, the mean loss."""
    from transformers import AutoModelForCausalLM

    model, rows = AutoModelForCausalLM.from_pretrained(inputs / "model"), examples(inputs, "eval")
    losses = []
    for weights, numbers in scored:
        for name, parameter in model.named_parameters():
            parameter.data.copy_(torch.as_tensor(weights[name]))
        losses.append(mean_loss(model, [rows[number] for number in numbers]).item())
    return losses


@pytest.fixture(scope="module")
def expected(inputs):
    return on_ranks(1, plain_loop, inputs)[0]


@pytest.mark.parametrize(
    ("world_size", "more"),
    [
        pytest.param(2, [], id="zero3"),
        *(
            pytest.param(world_size, more, id=name, marks=pytest.mark.slow)
            for name, (world_size, more) in {
                "3-ranks-recomputing": (3, ["--activation_checkpointing", "--micro_batch_size", 1]),
                "zero0-1-rank": (1, ["--zero_stage", 0]),
                "zero2-json": (2, ["--deepspeed_config", CONFIGS / "zero2.json"]),
                "offload-json": (2, ["--deepspeed_config", CONFIGS / "zero3_offload.json"]),
                "autotp": (2, ["--deepspeed_config", Path(__file__).with_name("autotp.json")]),
            }.items()
        ),
    ],
)
def test_matches_a_plain_loop(world_size, more, inputs, expected, tmp_path):
    losses, trajectory = expected
    held_out = runs.run(world_size, runs.flags(inputs, tmp_path, *SETTINGS, *SCHEDULE, *more))

    assert list(runs.curve(tmp_path, "train/loss").values()) == pytest.approx(losses, abs=1e-5)
    assert list(runs.curve(tmp_path, "train/lr").values()) == pytest.approx(RATES)
    record = runs.record(tmp_path / "bema")
    live, mix = trajectory[-1], oracle.mix(trajectory, record["mix"], update_freq=2)
    runs.assert_weights(tmp_path / "model", live)
    runs.assert_weights(tmp_path / "bema", mix)

    # Seven examples fill no batch evenly, so one counted twice or never would show.
    every, test_split = range(7), HeldOut(7, score=None).splits().test
    scored = [(live, every), (oracle.power(trajectory, 17), every)]
    scored += [(live, test_split), (mix, test_split)]
    test = record["verdict"]["test"]
    reported = [held_out["live"], held_out["bema"], test["live"], test["score"]]
    assert reported == pytest.approx(on_ranks(1, losses_of, inputs, scored)[0], abs=1e-5)
    assert (test["examples"], test["gain"]) == (6, test["live"] - test["score"])
    for kind in ("live", "bema"):
        assert runs.curve(tmp_path, f"eval/{kind}/loss") == {6: held_out[kind]}
    loss, _ = on_ranks(1, load_and_evaluate, inputs, tmp_path / "model")[0]
    assert loss == pytest.approx(held_out["live"], abs=1e-5)
    assert on_ranks(1, load_and_evaluate, inputs, tmp_path / "bema")[0][0] < loss


@pytest.mark.slow
def test_what_the_export_command_writes(inputs, expected, tmp_path, capsys):
    run, out, (_, trajectory) = tmp_path / "run", tmp_path / "out", expected
    runs.run(1, runs.flags(inputs, run, *SETTINGS, *SCHEDULE, "--save_every", 4))
    runs.assert_same_weights(runs.export(run, out), run / "bema")
    assert runs.record(out)["mix"] == runs.record(run / "bema")["mix"]
    assert "Wrote the mix" in capsys.readouterr().out

    runs.export(run / "checkpoints/step-00000004", out)
    runs.assert_weights(out, oracle.power(trajectory[:5], 17))
    assert "Wrote the power average" in capsys.readouterr().out
    runs.assert_weights(runs.export(run, out, "--weights=power"), oracle.power(trajectory, 17))
    runs.export(run, out, "--weights=standard")
    runs.assert_weights(out, oracle.average(trajectory, update_freq=2))


@pytest.mark.slow
def test_exports_in_the_precision_of_training_and_reports_once(inputs, tmp_path, capsys):
    runs.run(2, runs.flags(inputs, tmp_path, "--bema", "--precision", "bf16", "--eval_every", 4))
    printed = capsys.readouterr().out
    assert printed.count("update_freq=1, chosen for 6 steps") == 1
    assert printed.count("Held-out loss per response token, on 7 examples") == 1
    assert list(runs.curve(tmp_path, "eval/bema/loss")) == [4, 6]
    assert runs.curve(tmp_path, "bema/alpha")[6] == pytest.approx(16**-0.2)
    assert on_ranks(1, load_and_evaluate, inputs, tmp_path / "bema")[0][1] == torch.bfloat16


def largest_parameter_while_loading(argv):
    import deepspeed

    initialize, sizes = deepspeed.initialize, []

    def spy(*, model, **kwargs):
        sizes.extend((p.numel(), p.ds_tensor.numel(), p.ds_numel) for p in model.parameters())
        return initialize(model=model, **kwargs)

    deepspeed.initialize = spy
    runs.launch(argv)
    return max(sizes, key=lambda size: size[2])


@pytest.mark.slow
def test_zero3_partitions_the_model_as_it_loads(inputs, tmp_path):
    argv = runs.flags(inputs, tmp_path, "--steps", 1)
    for gathered, partition, whole in on_ranks(2, largest_parameter_while_loading, argv):
        assert (gathered, partition) == (0, whole // 2)


@pytest.mark.slow
def test_a_deepspeed_scheduler_and_optimizer_are_followed_across_a_resume(inputs, tmp_path):
    config = tmp_path / "ds.json"
    warmup = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
    config.write_text(
        json.dumps(
            {
                "optimizer": {"type": "SGD", "params": {"lr": "auto", "momentum": 0.9}},
                "scheduler": {"type": "WarmupLR", "params": {**warmup, "warmup_type": "linear"}},
                "zero_optimization": {"stage": 1, "reduce_bucket_size": "auto"},
            }
        )
    )
    more = ["--deepspeed_config", config, "--lr_warmup_iters", 4]
    whole, cut = (runs.flags(inputs, tmp_path / n, *more, adam=False) for n in ("whole", "cut"))
    runs.run(2, whole)
    runs.run(2, [*cut, "--exit_after_steps", 3])
    runs.run(2, cut)
    rates = list(runs.curve(tmp_path / "cut", "train/lr").values())
    assert rates == pytest.approx([0, 0, 0.0025, 0.005, 0.0075, 0.01])
    runs.assert_same_weights(tmp_path / "cut/model", tmp_path / "whole/model")


@pytest.mark.slow
def test_divergence_ends_every_rank_and_keeps_the_checkpoints(inputs, tmp_path):
    more = [
        "--lr",
        1e30,
        "--weight_decay",
        1,
        "--save_every",
        1,
        "--steps",
        20,
        "--keep_checkpoints",
        1,
    ]
    assert "diverged" in runs.refusal(2, runs.flags(inputs, tmp_path, *more))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000001"]


def test_a_broken_row_is_named_before_training(inputs, tmp_path):
    broken = tmp_path / "broken.jsonl"
    broken.write_text((inputs / "train.jsonl").read_text() + '{"question": "and no more"}\n')
    message = runs.refusal(2, runs.flags(inputs, tmp_path / "run", "--data.train", broken))
    assert "broken.jsonl" in message and "line 24" in message and "question" in message
    assert not (tmp_path / "run/metrics.jsonl").exists()
