"""Epochs, gradient accumulation, the warm-up's ratio and the warm-up-stable-decay schedule."""

import random
from types import SimpleNamespace

import pytest
import torch
import yaml

from scale_bema.errors import InputError
from scale_bema.train.config import parse_config
from scale_bema.train.loop import learning_rate
from scale_bema.train.resolve import resolve
from tests.engines.deepspeed.launch import on_ranks
from tests.train import plain, runs
from tests.train.test_config import from_yaml, resolved


def settled(flags, world_size=2, earlier=None, examples=100):
    return resolve(parse_config(flags.split()), world_size, None, earlier, examples)


def record(config, step):
    return SimpleNamespace(
        step=step,
        examples=step * config.global_batch_size,
        settings=vars(config),
        relative=config.relative,
        batching={"packing": config.packing},
        counters={},
        optimization={},
        bema=None,
    )


@pytest.mark.parametrize(
    ("flags", "batch", "steps", "warmup"),
    [
        ("--epochs 3 --gradient_accumulation_steps 4 --warmup_ratio 0.1", 16, 19, 2),
        ("--epochs 0.07 --global_batch_size 1", 1, 7, 0),
        ("--epochs 1e-9 --warmup_ratio 1", 4, 1, 1),
        ("--warmup_ratio 0.07", 4, 100, 7),
        ("--gradient_accumulation_steps 3 --global_batch_size 12", 12, 100, 0),
        ("--epochs 9 --lr_decay_style WSD --lr_wsd_decay_iters 200", 4, 225, 0),
    ],
)
def test_what_the_settings_come_to(flags, batch, steps, warmup, tmp_path):
    config, _ = settled(flags)
    again = from_yaml(tmp_path, yaml.safe_dump(config.as_settings()))
    for each in (config, again):
        assert (each.global_batch_size, each.steps, each.lr_warmup_iters) == (batch, steps, warmup)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 2 --steps 100", "epochs is 2.0 and steps is 100"),
        ("--warmup_ratio 0.1 --lr_warmup_iters 0", "warmup_ratio is 0.1 and lr_warmup_iters is 0"),
        ("--gradient_accumulation_steps 3 --global_batch_size 8", "is 12, but global_batch_size"),
        ("--lr_wsd_decay_iters 3", "lr_decay_style is constant"),
        ("--lr_decay_style wsd --lr_wsd_decay_iters 20 --epochs 1 --warmup_ratio .5", "not fit"),
        ("--epochs 0", "epochs must be above 0"),
        ("--epochs .inf", "epochs must be"),
        ("--warmup_ratio 10", "warmup_ratio must be from 0 to 1"),
        ("--gradient_accumulation_steps 0", "gradient_accumulation_steps must be"),
    ],
)
def test_contradictions_are_refused_by_name(flags, message):
    with pytest.raises(InputError, match=message):
        settled(flags)


def test_a_flag_overrides_the_other_of_its_pair_in_a_file(tmp_path):
    direct = "steps: 7\nlr_warmup_iters: 3\nglobal_batch_size: 5"
    relative = "epochs: 2\nwarmup_ratio: 0.5\ngradient_accumulation_steps: 5"
    for file, other, expected in ((direct, relative, (10, 5, 20)), (relative, direct, (7, 3, 5))):
        flags = [f"--{line.replace(': ', '=')}" for line in other.splitlines()]
        config, _ = resolve(from_yaml(tmp_path, file, *flags), 2, None, None, 100)
        assert (config.steps, config.lr_warmup_iters, config.global_batch_size) == expected
    with pytest.raises(InputError, match=r"epochs is 2\.0 and steps is 7"):
        from_yaml(tmp_path, "steps: 7\nepochs: 2")


def test_accumulation_must_agree_with_a_deepspeed_file(tmp_path):
    flag = "--gradient_accumulation_steps=3"
    for value in (3, "auto"):
        config, _ = resolved(tmp_path, {"gradient_accumulation_steps": value}, flag)
        assert config.global_batch_size == 12
    with pytest.raises(InputError, match=r"is 3, but .*ds\.json makes it 4"):
        resolved(tmp_path, {"gradient_accumulation_steps": 4}, flag)


def test_a_deepspeed_files_accumulation_gives_way_only_to_a_change_of_ranks(tmp_path):
    earlier = record(resolved(tmp_path, {"gradient_accumulation_steps": 3})[0], step=1)

    def batch(count, world_size, *, resumes=True):
        (path := tmp_path / "ds.json").write_text(f"{{gradient_accumulation_steps: {count}}}")
        config = parse_config([f"--deepspeed_config={path}"])
        return resolve(config, world_size, None, earlier, resumes=resumes)[0].global_batch_size

    assert (batch(3, 2), batch(3, 5), batch(4, 2), batch(3, 5, resumes=False)) == (12, 12, 16, 30)


def test_a_resume_keeps_what_the_same_settings_first_came_to():
    rng = random.Random(0)
    for _ in range(5):
        flags = f"--gradient_accumulation_steps {rng.randint(1, 5)} --warmup_ratio 0.3 --epochs"
        epochs, size = rng.randint(1, 30) / 10, rng.randint(1, 999)
        first, _ = settled(f"{flags} {epochs}", rng.randint(1, 4), examples=size)
        earlier = record(first, rng.randint(1, first.steps))
        again, notes = settled(f"{flags} {epochs}", 5, earlier, size)
        longer, _ = settled(f"{flags} 90", 5, earlier, size)
        assert again.steps == first.steps < longer.steps
        assert f"keeps its global batch of {first.global_batch_size}" in notes[0]
        for config in (again, longer):
            assert config.global_batch_size == first.global_batch_size
            assert config.lr_warmup_iters == first.lr_warmup_iters


def test_epochs_count_the_examples_of_a_checkpoint_with_another_batch():
    earlier = record(settled("--gradient_accumulation_steps 1")[0], step=10)
    config, notes = settled("--gradient_accumulation_steps 5 --epochs 1", 2, earlier)
    assert (config.global_batch_size, config.steps) == (20, 13)
    assert "the checkpoint's global batch was 4" in notes[0]


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("--steps 7 --lr_warmup_iters 2 --lr_wsd_decay_iters 4 --min_lr 2", [3, 6, 6, 6, 5, 4, 3]),
        ("--steps 21", [6] * 19 + [4, 2]),
        ("--steps 2 --warmup_ratio 1", [3, 6]),
    ],
)
def test_wsd(flags, rates):
    config, _ = settled(f"--lr 6 --lr_decay_style wsd {flags}")
    assert [learning_rate(config, n + 1) for n in range(config.steps)] == pytest.approx(rates)


RATES = [0.005, 0.01, 0.01, 0.01, 0.01, 0.0075, 0.005, 0.0025]


def plain_loop(inputs):
    from transformers import AutoModelForCausalLM

    return plain.train(AutoModelForCausalLM.from_pretrained(inputs / "model"), inputs, RATES, 6)


@pytest.mark.slow
def test_a_run_killed_on_two_ranks_and_resumed_on_one_is_the_plain_loop(inputs, tmp_path, capsys):
    argv = runs.flags(inputs, tmp_path)
    del argv[argv.index("--steps") : argv.index("--lr")]
    argv += ["--epochs", 2, "--micro_batch_size", 1, "--gradient_accumulation_steps", 3]
    argv += ["--warmup_ratio", 0.2, "--lr_decay_style", "wsd", "--lr_wsd_decay_iters", 4]
    plain.kill_in(4, argv)
    changed = runs.refusal(1, [*argv, "--gradient_accumulation_steps=4", "--lr_wsd_decay_iters=2"])
    assert "global_batch_size was 6 and is now 4" in changed
    assert "lr_wsd_decay_iters was 4 and is now 2" in changed
    runs.run(1, argv)
    assert "is 3, but the run keeps its global batch of 6" in capsys.readouterr().out
    ((losses, trajectory),) = on_ranks(1, plain_loop, inputs)
    assert [*runs.curve(tmp_path, "train/lr").values()] == pytest.approx(RATES)
    assert [*runs.curve(tmp_path, "train/loss").values()] == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(runs.weights(tmp_path / "model"), trajectory[-1], rtol=0, atol=2e-5)
