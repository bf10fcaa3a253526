"""The default name of a run's folder."""

import shutil

import pytest

from scale_bema.errors import InputError
from scale_bema.train.config import parse_config
from scale_bema.train.resolve import resolve
from scale_bema.train.run_name import output_dir, refuse_restart_of_older_run
from scale_bema.train.settings import Settings
from tests import SAMPLES
from tests.train.test_config import from_yaml


def name(flags):
    return str(output_dir(parse_config(flags.split())))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--bema", "runs/tiny-00f0c5d9ff"),
        ("--model a/b --data.train c --lr 1e-5 --bema.lag 3 --lora.r 4", "runs/b-d61192ea66"),
    ],
)
def test_a_name_never_changes(flags, expected):
    """If this fails, every run under a default name would start again after the upgrade."""
    assert name(flags) == expected


def test_a_changed_default_leaves_the_name_alone(monkeypatch):
    before = name("--bema")
    monkeypatch.setitem(Settings.__init__.__kwdefaults__, "clip_grad", 0.5)
    assert parse_config([]).clip_grad == 0.5 and name("--bema") == before


def test_each_setting_that_makes_another_run_gives_another_name():
    different = [
        *("", "--seed 1", "--engine megatron", "--lr_decay_style wsd", "--resume_from a"),
        *("--lr_decay_style wsd --lr_wsd_decay_iters 3", "--warmup_ratio .1", "--warmup_ratio .2"),
        *("--epochs 1", "--epochs 2", "--gradient_accumulation_steps 2"),
        *("--gradient_accumulation_steps 2 --micro_batch_size 3", "--data.max_length 9"),
        *("--data.train a", "--data.train a --data.eval b", "--data.train a --data.text_key t"),
        *("--bema", "--bema.lag 3", "--lora", "--lora.r 4", "--lora.target_modules a"),
        *("--deepspeed_config a.json", "--router_aux_loss_coef 0.01"),
    ]
    assert len({*map(name, different)}) == len(different)


@pytest.mark.parametrize(
    "more",
    [
        "--steps 7 --eval_every 1 --save_every 1 --exit_after_steps 1 --metrics.console_every 1",
        "--zero_stage 1 --micro_batch_size 9 --packing false --attn_implementation eager",
        "--bema.tune false --bema.offload all --exact_match",
        "--data.cache_dir a --data.encoding cp1252 --data.max_eval_examples 3",
        "--lora.r 4 --lora false",
    ],
)
def test_what_may_change_at_a_resume_keeps_the_name(more):
    assert name(f"--bema {more}") == name("--bema")


def test_a_resume_may_trade_micro_batch_size_for_accumulation():
    flags = "--micro_batch_size {} --gradient_accumulation_steps {}"
    assert name(flags.format(4, 2)) == name(flags.format(1, 8))
    assert name("--gradient_accumulation_steps 4") == name(flags.format(1, 8))


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("lr: 1\nweight_decay: 1e-1", "--weight_decay 0.1 --lr 1.0"),
        ("bema: {enabled: true, lag: 3}", "--bema.lag 3.0"),
        ("bema: {extra: {a: {decay: 9e-1}}}", '--bema.extra {"a":{"decay":0.9}}'),
        ("data: {train: [a]}\nlr_decay_style: WSD", "--data.train a --lr-decay-style wsd"),
        ("lora: {target_modules: [a, b]}", "--lora --lora.target_modules b a"),
        ("seed:\nlr: null", ""),
    ],
)
def test_a_file_and_flags_give_one_name(text, flags, tmp_path):
    assert str(output_dir(from_yaml(tmp_path, text))) == name(flags)


def test_a_replaced_setting_is_not_in_the_name(tmp_path):
    config = from_yaml(tmp_path, "lr_warmup_iters: 3", "--warmup_ratio=0.1")
    assert str(output_dir(config)) == name("--warmup_ratio 0.1")


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["run-v1", "run-v2"])
def test_only_the_command_of_an_earlier_releases_run_is_refused(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    older = shutil.copytree(SAMPLES / sample / "run", tmp_path / "runs/model-0f1ae4b4")
    same = "--bema --model model --data.train train.jsonl --lr 0.01 --adam_eps 1e-4"

    def start(flags):
        asked = parse_config(flags.split())
        refuse_restart_of_older_run(asked, resolve(asked, 1, None)[0])

    for more in ("", "--steps 9 --global_batch_size 5", "--epochs 2 --bema.method bema"):
        with pytest.raises(InputError, match="give --output_dir runs/model-0f1ae4b4"):
            start(f"{same} {more}")
    for more in ("--output_dir new", "--seed 1", "--bema false", "--lora", "--data.train b"):
        start(f"{same} {more}")
    start(same.replace("--lr 0.01", ""))

    output_dir(parse_config(same.split())).mkdir()  # the user has chosen to start again
    start(same)
    (older / "config.yaml").write_text("[")
    start(f"{same} --global_batch_size 5")
