"""Flags, YAML and DeepSpeed JSON."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
import yaml

from scale_bema import BEMAConfig
from scale_bema.checkpoint.claim import CONFIG_HEADER
from scale_bema.errors import InputError, ScaleBemaError
from scale_bema.train.backends.deepspeed.engine_config import engine_config
from scale_bema.train.config import parse_config
from scale_bema.train.resolve import resolve
from tests import ROOT, SAMPLES

ASKS = {"output_router_logits": True}
WARMUP = {
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1, "warmup_num_steps": 3}}
}


def from_yaml(tmp_path, text, *flags):
    (tmp_path / "run.yaml").write_bytes(text.encode())
    return parse_config([*flags, "--config", str(tmp_path / "run.yaml")])


def resolved(tmp_path, deepspeed_json, *flags, world_size=2):
    text = deepspeed_json if isinstance(deepspeed_json, str) else json.dumps(deepspeed_json)
    (tmp_path / "ds.json").write_bytes(text.encode())
    config = parse_config(["--deepspeed_config", str(tmp_path / "ds.json"), *flags])
    return resolve(config, world_size, SimpleNamespace())


def test_flags_override_yaml_wherever_they_stand(tmp_path):
    text = "\ufefflr: 1e-4\r\nsteps: 7\r\nbema:\r\n  lag: 3\r\ndata.max_length: 64\r\n"
    config = from_yaml(tmp_path, text, "--local_rank=1", "--steps", "9", "--bema.update-freq=2")
    assert (config.lr, config.steps, config.data.max_length) == (1e-4, 9, 64)
    assert config.bema.averages().main == BEMAConfig(update_freq=2, lag=3)


@pytest.mark.parametrize(
    ("flags", "state"),
    [
        ("--bema", "power ema theta0"),
        ("--bema.tune", "power ema theta0"),
        ("--bema --bema.tune false", "power ema theta0"),
        ("--bema.method bema", "ema theta0"),
        ("--bema.tune false --bema.tune_examples 3", "power ema theta0"),
        ("--bema.method power", "power"),
        ("--bema.method ema", "ema"),
        ("--bema.tune false", ""),
        ("", ""),
    ],
)
def test_tuning_comes_with_averaging_and_never_turns_it_on_by_itself(flags, state):
    averages = resolve(parse_config(flags.split()), 1, None)[0].bema.averages()
    assert (averages.state_names if averages else []) == state.split()


@pytest.mark.parametrize(
    ("header", "tune", "method"),
    [
        ("# The resolved settings of a scale_bema run. Format version 1.\n", "true", "auto"),
        ("# The resolved settings of a scale_bema run. Format version 1.\n", "false", "bema"),
        (CONFIG_HEADER, "true", "bema"),
        ("", "true", "bema"),
    ],
)
def test_only_an_earlier_releases_tuned_bema_is_read_as_auto(header, tune, method, tmp_path):
    text = f"{header}bema: {{method: bema, tune: {tune}}}"
    assert from_yaml(tmp_path, text).bema.method == method
    assert from_yaml(tmp_path, text, "--bema.method=bema").bema.method == "bema"


def test_the_ways_to_switch_averaging(tmp_path):
    assert parse_config([]).bema.averages() is None
    assert parse_config(["--bema", "--steps", "3"]).bema.averages()
    assert from_yaml(tmp_path, "bema: true").bema.averages()
    assert from_yaml(tmp_path, "bema: {lag: 3}", "--bema", "false").bema.averages() is None


@pytest.mark.parametrize("text", ["007", "1e3", "no", "a: b", "[x]", "$(id) 'x'", "-x"])
def test_text_stays_text(text):
    config = parse_config(["--output_dir", text, "--data.train", "f", "--data.prompt_key", text])
    assert (config.output_dir, config.data.prompt_key) == (text, text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step 3", "Did you mean steps"),
        ("--update_freq 3", "Did you mean bema.update_freq"),
        ("--steps", "--steps needs a value"),
        ("--steps 0", "steps must be a whole number from 1 up"),
        ("--steps many", "steps"),
        ("--lr .nan", "lr must be 0 or more"),
        ("--adam_beta2 1", "adam_beta2 must be at least 0 and below 1"),
        ("--bema.update_freq 0", "update_freq must be at least 1"),
        ("--bema.update_freq 2.5", "update_freq"),
        ("--precision fp8", "precision"),
        ("--tensor-model-parallel-size 2", "setting of --engine megatron"),
        ("--make_vocab_size_divisible_by 128", "setting of --engine megatron"),
        ("--profile.steps 3", "off without profile.first_step"),
        ("--bema.decay 0.9 --bema.ema_power 0.5", "decay replaces the schedule"),
        ("--bema=", "bema.enabled must be true or false"),
        ("--engine megatron --zero_stage 2", "setting of --engine deepspeed"),
        ("--config missing.yaml", "Cannot read the config missing.yaml"),
        ("train.jsonl", "Expected a flag"),
    ],
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(InputError, match=message):
        parse_config(flags.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz: 3", "no setting 'stepz'"),
        ("steps: 3\nsteps: 4", "line 2 repeats 'steps'"),
        ("data.eval: a\ndata: {eval: b}", "data.eval is given twice"),
        ("", "it is empty"),
        ("# steps: 3", "it is empty"),
        ("bema:\n  # lag: 3", "the section bema is empty"),
        ("lora: {}", "the section lora is empty"),
        ("exact_match:\n  batch_size:", "the section exact_match is empty"),
        ("profile.first_step:", "the section profile is empty"),
        ("bema: {lag: 3, tune: }", "bema.tune is empty. Write true or false"),
        ("bema: {extra: {slow: {lag: }}}", "has an empty entry"),
        ("data:\n  train:\n    - a\n    -", "has an empty entry"),
        ("data:\n  train:", "data.train is empty"),
        ("clip_grad: null", "clip_grad cannot be null"),
        ("steps: [", "not valid YAML"),
        ("- steps", "must map"),
        ("steps: &a [*a]", "nested too deeply"),
        pytest.param("steps: " + "[" * 5000, "16 levels deep", id="deep"),
        ("steps: !!python/name:os.system", "not valid YAML"),
        pytest.param(f"steps: &a [{'*a, ' * 99}*a]", "nested too deeply", id="many aliases"),
        pytest.param("#" * (2**20 + 1), "limit of 1 MiB", id="large"),
    ],
)
@pytest.mark.slow
def test_bad_yaml_is_named(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        from_yaml(tmp_path, text)


@pytest.mark.parametrize("name", ["2026-03-14", "2026-02-30", "2026-03-14 25:00:00"])
def test_a_name_that_looks_like_a_date_stays_text(name, tmp_path):
    assert from_yaml(tmp_path, f"output_dir: {name}").output_dir == name
    assert parse_config(["--output_dir", name]).output_dir == name


def doubling(template):
    """Each of 40 anchors holds the one before it twice."""
    links = (f"&a{n + 1} " + template.replace("X", f"*a{n}") for n in range(40))
    return f"[&a0 {{k: 1}}, {', '.join(links)}]"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", "9" * 400),
        ("steps", "2026-03-14"),
        ("steps", "[" * 5000),
        ("seed", "9" * 5000),
        ("seed", ":".join(["59"] * 30_000)),
        ("eval_every", "0x" + "f" * 5000),
        ("lr", "9" * 400 + ".5"),
        ("lr", "0x" + "f" * 5000),
        ("distributed_timeout_minutes", "9" * 18),
        ("micro_batch_size", "9" * 12),
        ("global_batch_size", "9" * 9),
        ("bema.update_freq", "9" * 30),
        ("bema.extra", f"{{slow: {{lag: {'9' * 400}}}}}"),
        ("bema.extra", doubling("{<<: [X, X]}")),
        ("profile.ranks", doubling("[X, X]")),
        ("activation_checkpointing", "!!bool maybe"),
        ("precision", "x" * 5000),
    ],
    ids=lambda text: text[:12],
)
def test_an_oversized_or_odd_value_gets_one_short_line(name, value, tmp_path):
    for parse in (
        lambda: from_yaml(tmp_path, f"{name}: {value}"),
        lambda: parse_config([f"--{name}", value]),
    ):
        with pytest.raises(InputError) as refusal:
            parse()
        assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 700


@pytest.mark.parametrize(
    ("steps", "update_freq"), [(1, 1), (20, 5), (100, 25), (1000, 79), (10**6, 400)]
)
def test_update_freq_suits_the_run(steps, update_freq):
    config, notes = resolve(parse_config(["--bema", f"--steps={steps}"]), 1, None)
    assert config.bema.update_freq == update_freq
    assert f"update_freq={update_freq}," in notes[0]


@pytest.mark.parametrize(
    ("flags", "counters", "one_gpu", "stage"),
    [
        ("", None, True, 2),
        ("", None, False, 3),
        ("--zero_stage=3", None, True, 3),
        ("--deepspeed_config=auto.json", None, True, 3),  # it may offload parameters
        ("", {"zero_stage": 2}, False, 2),
        ("", {"zero_stage": 0}, True, 0),
        ("", {}, True, 3),  # a checkpoint of the first release
        ("--zero_stage=1", {"zero_stage": 2}, True, 1),
    ],
)
def test_the_default_zero_stage(flags, counters, one_gpu, stage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "auto.json").write_text('{"zero_optimization": {"stage": "auto"}}')
    assert (
        parse_config(flags.split()).backend.with_defaults(counters, one_gpu=one_gpu).stage == stage
    )


@pytest.mark.parametrize(
    ("layout", "connections"), [("tensor_model", "1"), ("context", "1"), ("pipeline_model", None)]
)
def test_one_cuda_connection_where_megatron_overlaps_by_order(layout, connections):
    backend = parse_config(["--engine=megatron", f"--{layout}_parallel_size=2"]).backend
    assert backend.environment().get("CUDA_DEVICE_MAX_CONNECTIONS") == connections


def test_auto_values_follow_the_settings(tmp_path):
    schedule = {"total_num_steps": "auto", "warmup_max_lr": "auto"}
    users = {
        "fp16": {"enabled": "auto", "loss_scale_window": 1000},
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": 1e-6}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto", "sub_group_size": "auto"},
        "gradient_accumulation_steps": 4,
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": 3,
    }
    text = "\ufeff" + json.dumps(users, indent=2).replace("\n", "\r\n")
    config, _ = resolved(tmp_path, text, "--lr=0.5", "--precision=fp16", "--steps=9")
    filled = engine_config(config, config.backend, 10, on_cpu=False)
    assert (config.global_batch_size, filled["gradient_accumulation_steps"]) == (24, 4)
    assert filled["optimizer"]["params"] == {
        "lr": 0.5,
        "betas": [0.9, 0.999],
        "eps": 1e-6,
        "weight_decay": 0,
    }
    assert filled["scheduler"]["params"] == {"total_num_steps": 9, "warmup_max_lr": 0.5}
    assert filled["zero_optimization"] == {"stage": 2, "reduce_bucket_size": 100}
    assert filled["fp16"] == {"enabled": True, "loss_scale_window": 1000}
    assert filled["bf16"] == {"enabled": False}


@pytest.mark.parametrize("name", ["zero2", "zero3", "zero3_offload"])
def test_a_shipped_json_takes_the_settings_and_has_no_auto_left(name, tmp_path):
    text = (ROOT / f"configs/deepspeed/{name}.json").read_text()
    config, _ = resolved(tmp_path, text, "--precision=bf16", "--clip_grad=0.5")
    filled = engine_config(config, config.backend, 10, on_cpu=False)
    assert (filled["bf16"], filled["gradient_clipping"]) == ({"enabled": True}, 0.5)
    assert filled["zero_optimization"]["stage"] == int(name[4]) and "auto" not in str(filled)


def test_a_deepspeed_config_may_have_comments_and_trailing_commas(tmp_path):
    text = """{
      // One card.
      "train_micro_batch_size_per_gpu": 3,  # more do not fit
      /* "fp16": {"enabled": true}, */
      "optimizer": {"params": {"betas": [0.0, 0.5,],},},
      "zero_optimization": {"stage": 1, "reduce_bucket_size": 5e8,},
    }"""
    config, _ = resolved(tmp_path, text, "--precision=fp32")
    assert (config.micro_batch_size, config.backend.stage) == (3, 1)
    filled = engine_config(config, config.backend, 10, on_cpu=True)
    assert repr(filled["optimizer"]["params"]["betas"]) == "[0.0, 0.5]"


def test_a_setting_that_the_json_leaves_out_still_applies(tmp_path):
    users = {"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}
    config, _ = resolved(tmp_path, users, "--weight_decay=0.3", "--adam_beta2=0.95")
    params = engine_config(config, config.backend, 10, on_cpu=False)["optimizer"]["params"]
    assert params == {"lr": 0.1, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.3}


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ({"optimizer": {"params": {"lr": 0.1}}}, ["--lr=0.2"], "lr is 0.2, but .* makes it 0.1"),
        ({"bf16": {"enabled": True}}, ["--precision=fp16"], "makes it bf16"),
        ({"gradient_accumulation_steps": 2}, ["--global_batch_size=4"], "is 8, but global_batch"),
        ({"gradient_accumulation_steps": 2, "train_batch_size": 4}, [], "is 8, but global_batch"),
        ({"gradient_accumulation_steps": 0}, [], "from 1 up to"),
        (WARMUP, ["--lr_decay_style=constant"], "lr_decay_style is set, but would have no effect"),
        (WARMUP, ["--lr_warmup_iters=0"], "lr_warmup_iters is set, but"),
        (WARMUP, ["--warmup_ratio=0.1"], "warmup_ratio is set, but"),
        (WARMUP, ["--lr=0.2"], "lr is set, but"),
        ({}, ["--min_lr=1e-6"], "min_lr is set, but"),
        ({"torch_autocast": {"enabled": True}}, ["--precision=fp32"], "precision is set, but"),
        ({"optimizer": {"type": "SGD"}}, ["--adam_beta1=0.9"], "adam_beta1 is set, but"),
        ({"optimizer": {"params": {"adam_w_mode": False}}}, [], 'needs the type "Adam"'),
        ({"optimizer": {"params": {"amsgrad": "no"}}}, [], "amsgrad .* must be true or false"),
        ({"optimizer": {"params": {"max_grad_norm": 1}}}, [], "gradient_clipping"),
        ({"optimizer": {"params": {"betas": [0.9]}}}, [], "two numbers"),
        ({"optimizer": {"lr": 0.1}}, [], "belongs in"),
        ({"scheduler": {"params": {}}}, [], 'needs a "type"'),
        ({"train_batch_size": "8"}, [], 'must be a number or "auto"'),
        ({"train_batch_size": 0}, [], "global_batch_size must be"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, [], "NVMe offload"),
        ({"optimizer": {"type": "Muon"}}, [], "cannot checkpoint the optimizer Muon"),
        ('{"a" 1}', [], "not valid JSON: .* line 1"),
        ('{"a": 1 /* open', [], "has no end"),
        ("\n", [], "it is empty"),
        ('{"a": 1e999}', [], "not valid JSON"),
        ('{"bf16": {\n"enabled": False,\n}}', [], "bf16.enabled .* must be true or false"),
        ({"gradient_clipping": 10**400}, [], "gradient_clipping' is too large"),
        ({"zero_optimization": {"stage": 4}}, [], "stage .* up to 3"),
        ({"gradient_accumulation_steps": 2**40}, [], "gradient_accumulation_steps .* up to"),
        ({"optimizer": {"params": {"betas": ["a", 1]}}}, [], "betas in"),
        ('{"a": 1, "a": 2}', [], "a appears twice"),
        ("[]", [], "must hold a JSON object"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, [], "both bf16 and fp16"),
        pytest.param('{"a":' * 50 + "1" + "}" * 50, [], "16 levels", id="deep"),
    ],
)
@pytest.mark.slow
def test_bad_deepspeed_json_is_named(content, flags, message, tmp_path):
    with pytest.raises(ScaleBemaError, match=message):
        resolved(tmp_path, content, *flags)


def test_extra_averages_start_from_the_main_ones_settings(tmp_path):
    text = "bema:\n  lag: 3\n  extra:\n    slow: {update_freq: 50, decay: 9e-1}\n"
    by_flag = ["--bema.lag=3", "--bema.extra", "{slow: {update_freq: 50, decay: 0.9}}"]
    for config in (from_yaml(tmp_path, text), parse_config(by_flag)):
        slow = BEMAConfig(50, lag=3, decay=0.9, method="bema")
        assert config.bema.averages().extra == {"slow": slow}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("{slow: {freq: 5}}", "bema.extra.slow has no setting 'freq'"),
        ("{slow: {update_freq: 0}}", "In the average slow: update_freq must be at least 1"),
        ("{slow: {lag: [1]}}", "nested too deeply"),
        ("[1]", "bema.extra"),
    ],
)
def test_a_bad_extra_average_is_named(extra, message, tmp_path):
    with pytest.raises(InputError, match=message):
        from_yaml(tmp_path, f"bema.extra: {extra}")


def test_repeated_sources_add_up_and_together_replace_a_files(tmp_path):
    (tmp_path / "a.yaml").write_text("data: {train: [a, b], eval: c}")
    file = ["--config", str(tmp_path / "a.yaml")]
    assert parse_config(file).data.train == ["a", "b"]
    for sources in (["x"], ["[ab]*.csv"], ["x,split=y", "1", "é😀 [1]: #"]):
        data = parse_config([*file, *(f"--data.train={source}" for source in sources)]).data
        assert (data.train, data.eval) == (sources if sources[1:] else sources[0], "c")


def test_repeated_held_out_sources_add_up():
    config = parse_config(["--data.eval=[a, b]", "--data.eval", "[cd]*.csv"])
    assert config.data.eval == ["a", "b", "[cd]*.csv"]
    assert parse_config(["--data.eval=a", "--data.eval=null"]).data.eval is None


def test_a_config_must_be_utf_8(tmp_path):
    (tmp_path / "run.yaml").write_bytes("output_dir: café".encode("cp1252"))
    with pytest.raises(InputError, match="is not UTF-8"):
        parse_config(["--config", str(tmp_path / "run.yaml")])


@pytest.mark.slow
def test_an_empty_value_is_the_default_or_is_refused_by_name(tmp_path):
    defaults = resolve(parse_config([]), 1, None)[0].as_settings()
    names = [*defaults]
    names += [
        f"{s}.{key}" for s in defaults if isinstance(defaults[s], dict) for key in defaults[s]
    ]
    refused = set()
    for name in ["steps", "data", "async_save", "lora", *random.Random(0).sample(names, 20)]:
        try:
            config = from_yaml(tmp_path, name.replace(".", ":\n  ") + ":")
        except InputError as error:
            assert name.partition(".")[0] in str(error)
            refused.add(name)
        else:
            assert resolve(config, 1, None)[0].as_settings() == defaults and not config.given
    assert refused >= {"async_save", "lora"} and not refused & {"steps", "data"}


@pytest.mark.parametrize("off", ["false", "0", "null"])
@pytest.mark.slow
def test_a_feature_that_is_turned_off_is_off_whatever_else_is_set(off, tmp_path):
    text = "bema: {tune_examples: 3}\nlora: {r: 4}\nexact_match: {batch_size: 2}"
    (tmp_path / "on.yaml").write_text(text)
    on, names = ["--config", str(tmp_path / "on.yaml")], ("bema", "lora", "exact_match")
    by_flags = parse_config([*on, *(f"--{name}={off}" for name in names)])
    by_file = from_yaml(tmp_path, "".join(f"{name}: {off}\n" for name in names), *on)
    for config in (by_flags, by_file):
        assert not (config.bema.averages() or config.lora.adapters() or config.exact_match.on)
    bema = resolve(parse_config([*on, f"--bema.tune={off}"]), 1, None)[0].bema
    assert bema.enabled and bema.tunes == (off == "null")  # a setting that is null has its default


@pytest.mark.parametrize(
    ("name", "default", "users"),
    [
        ("clip_grad", 1.0, {"gradient_clipping": 0.5}),
        ("weight_decay", 0.0, {"optimizer": {"params": {"weight_decay": 0.1}}}),
        ("adam_eps", 1e-8, {"optimizer": {"params": {"eps": 0.1}}}),
        ("adam_beta2", 0.999, {"optimizer": {"params": {"betas": [0.9, 0.5]}}}),
    ],
)
@pytest.mark.slow
def test_a_given_default_does_not_lose_to_the_json(name, default, users, tmp_path):
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({name: default}))
    listing = resolve(parse_config(["--zero_stage=0"]), 2, None)[0].as_settings()
    (tmp_path / "b.yaml").write_text(yaml.safe_dump(listing))
    for given in (f"--{name}={default}", *(f"--config={tmp_path}/{n}.yaml" for n in "ab")):
        with pytest.raises(InputError, match=f"{name} is {default}, but"):
            resolved(tmp_path, users, given)
    assert getattr(resolved(tmp_path, users)[0], name) != default


def test_a_runs_own_config_may_list_what_the_run_does_not_use(tmp_path):
    first, _ = resolved(tmp_path, WARMUP | {"optimizer": {"type": "SGD"}})
    text = yaml.safe_dump(first.as_settings())
    assert resolve(from_yaml(tmp_path, text), 2, None)[0].as_settings() == first.as_settings()
    with pytest.raises(InputError, match="min_lr is set, but"):
        resolve(from_yaml(tmp_path, text, "--min_lr=0"), 2, None)
    with pytest.raises(InputError, match="setting of --engine megatron"):
        from_yaml(tmp_path, text.replace("context_parallel_size: 1", "context_parallel_size: 2"))
    # A run that an earlier release began with such a flag could not resume without it.
    assert resolve(from_yaml(tmp_path, text, "--min_lr=0"), 2, None, resumes=True)


def test_in_the_first_releases_config_tune_examples_turned_tuning_on(tmp_path):
    path = shutil.copy(SAMPLES / "run-v1/run/config.yaml", tmp_path / "config.yaml")
    path.write_text(path.read_text().replace("tune_examples: null", "tune_examples: 2"))
    assert parse_config(["--config", str(path)]).bema.tunes


def test_a_null_in_the_json_counts_as_left_out_and_false_does_not(tmp_path):
    users = {"optimizer": {"type": None, "params": {"lr": None}}, "bf16": {"enabled": False}}
    config, _ = resolved(tmp_path, users, "--lr=0.5")
    assert (
        engine_config(config, config.backend, 10, on_cpu=True)["optimizer"]["params"]["lr"] == 0.5
    )
    config, _ = resolved(tmp_path, users | {"fp16": {"enabled": "auto"}}, "--precision=bf16")
    with pytest.raises(InputError, match=r"precision is bf16, but .* turns that off"):
        engine_config(config, config.backend, 10, on_cpu=True)


@pytest.mark.parametrize(
    ("kind", "options", "flags", "saved", "coef"),
    [
        ("mixtral", {"router_aux_loss_coef": 0.02}, "", None, 0.02),
        ("mixtral", {"output_router_logits": False}, "", None, None),
        ("mixtral", {}, "--router_aux_loss_coef=0", None, 0),
        ("mixtral", {}, "--router_aux_loss_coef=0.5", None, 0.5),
        ("mixtral", {}, "", {}, 0),  # a run that began without it
        ("mixtral", {}, "", {"router_aux_loss_coef": 0.001}, 0.001),
        ("jetmoe", {"aux_loss_coef": 0.03}, "", None, 0.03),
        ("dbrx", {"ffn_config": {"moe_loss_weight": 0.04}}, "", None, 0.04),
        ("llama4", {"output_router_logits": False, "text_config": ASKS}, "", None, 0.001),
    ],
)
def test_the_routers_loss_comes_from_the_models_config(kind, options, flags, saved, coef):
    from transformers import AutoConfig

    model = AutoConfig.for_model(kind, **ASKS | options)
    backend = parse_config(flags.split()).backend
    assert backend.with_model_defaults(model, saved, []).router_aux_loss_coef == coef


def test_a_value_that_looks_like_a_comment_stays_text():
    config = parse_config(["--data.train", "#1.jsonl", "--data.prompt_key=#", "--output_dir", " #"])
    assert (config.data.train, config.data.prompt_key, config.output_dir) == ("#1.jsonl", "#", " #")
    with pytest.raises(InputError, match="lr cannot be '#3'"):
        parse_config(["--lr", "#3"])
