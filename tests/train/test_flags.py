"""`--help`, and what a wrong name is answered with."""

import re

import pytest

from scale_bema.errors import InputError
from scale_bema.train.config import parse_config
from scale_bema.train.flags import FOREIGN_NAMES, TYPES, format_help


def test_every_setting_is_in_the_help_with_a_description():
    entries = re.split(r"^  --", format_help(), flags=re.MULTILINE)[2:]  # after --config
    assert [entry.split()[0] for entry in entries] == [n.removesuffix(".enabled") for n in TYPES]
    assert [entry for entry in entries if not re.match(r"\S+ \S+\s+(?!None|Default)", entry)] == []


@pytest.mark.parametrize("flags", ["--help", "--engine megatron -h", "--engine=deepspeed --help"])
def test_help_shows_each_option_in_its_group(flags, capsys):
    with pytest.raises(SystemExit) as stop:
        parse_config(flags.split())
    assert stop.value.code == 0
    groups = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", capsys.readouterr().out, re.MULTILINE))
    groups = {title: " ".join(text.split()) for title, text in groups.items()}
    for title, text in [
        ("Model", "--precision fp32|bf16|fp16"),
        (
            "Optimizer",
            "--clip_grad X Largest global gradient norm. 0 turns clipping off. Default: 1",
        ),
        ("The run", "--save_every N Steps between checkpoints."),
        ("Weight averaging", "--bema true|false Average the weights."),
        ("--engine deepspeed", "--zero_stage 0|1|2|3 The ZeRO stage"),
        ("--engine megatron", "--pipeline_model_parallel_size N Ranks that split the layers."),
    ]:
        [found] = [name for name in groups if text in groups[name]]
        assert title in found


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("learning_rate", "Did you mean lr?"),
        ("learning-rate", "Did you mean lr?"),
        ("learnig_rate", "Did you mean lr?"),
        ("max_steps", "Did you mean steps?"),
        ("per_device_train_batch_size", "Did you mean micro_batch_size?"),
        ("model_name_or_path", "Did you mean model?"),
        ("lr_scheduler_type", "Did you mean lr_decay_style?"),
        ("warmup_steps", "Did you mean lr_warmup_iters?"),
        ("bf16", "Did you mean precision? Give it the value bf16."),
        ("ddp_timeout", "Did you mean distributed_timeout_minutes? It counts minutes"),
        ("max_length", "Did you mean data.max_length?"),
        ("data.max_seq_length", "Did you mean data.max_length?"),
        ("bema_update_freq", "Did you mean bema.update_freq?"),
        ("bema.freq", "Did you mean bema.update_freq?"),
        ("batch_size", "Did you mean micro_batch_size or global_batch_size or"),
        ("num_train_epochs", "Did you mean epochs?"),
        ("lora_r", "Did you mean lora.r?"),
        ("lora.lora_alpha", "Did you mean lora.alpha?"),
        ("use_peft", "Did you mean lora?"),
        ("data.seed", "Did you mean seed?"),
        ("data", "Did you mean data.train?"),
        ("LR", "Did you mean lr?"),
        ("sede", "Did you mean seed?"),
        ("assistant_only_loss", "Leave it out."),
        ("lora_dropout", "Leave it out. Adapters train without dropout."),
        ("lora.dropout", "Leave it out. Adapters train without dropout."),
        ("load_in_4bit", "Leave it out. Quantised"),
        ("hub_model_id", "--help lists them."),
        ("dataloader_num_workers", "--help lists them."),
    ],
)
def test_a_wrong_flag_or_key_gets_the_right_suggestion(name, answer, tmp_path):
    (tmp_path / "run.yaml").write_text(f"{name}: 1")
    for flags in ([f"--{name}"], ["--config", str(tmp_path / "run.yaml")]):
        with pytest.raises(InputError, match=re.escape(f"no setting {name!r}. {answer}")):
            parse_config(flags)


def test_a_foreign_name_is_no_setting_and_points_to_one():
    settings = {name.removesuffix(".enabled") for name in TYPES}
    assert not settings & FOREIGN_NAMES.keys()
    assert set(re.findall(r"Did you mean (\S+)\?", " ".join(FOREIGN_NAMES.values()))) <= settings


def test_a_groups_name_stands_for_its_switch():
    assert parse_config(["--snapshot", "false"]).snapshot.enabled is False


@pytest.mark.parametrize("flag", ["--bf16", "--optim=adamw_torch", "--learning-rate=1", "--dtype"])
def test_a_transformers_flag_points_to_megatron_only_among_its_flags(flag):
    ours = ["--bema", "--micro-batch-size=2", "--local-rank=0", flag]
    for flags, points in ((ours, False), ([*ours, "--num-layers", "2"], True)):
        with pytest.raises(InputError) as error:
            parse_config(flags)
        assert ("Megatron" in str(error.value)) == points


@pytest.mark.parametrize(
    ("name", "value", "choices"),
    [
        ("precision", "bfloat16", "fp32, bf16 or fp16"),
        ("lr_decay_style", "constant_with_warmup", "constant, linear, cosine, wsd or WSD"),
        ("zero_stage", "4", "0, 1, 2 or 3"),
        ("bema.offload", "cpu", "theta0 or all"),
    ],
)
def test_a_wrong_choice_is_answered_with_the_right_ones(name, value, choices, tmp_path):
    (tmp_path / "run.yaml").write_text(f"{name}: {value}")
    for flags in ([f"--{name}", value], ["--config", str(tmp_path / "run.yaml")]):
        with pytest.raises(InputError, match=f"{name} must be {choices}"):
            parse_config(flags)
