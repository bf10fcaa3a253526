"""LoRA in the trainer, against PEFT in a plain loop."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from scale_bema.cli.main import main as cli
from scale_bema.errors import ScaleBemaError
from scale_bema.hook.finish import HeldOut
from scale_bema.train.config import parse_config
from scale_bema.train.lora import add_adapters
from scale_bema.train.model import model_config
from scale_bema.train.resolve import resolve
from tests import oracle
from tests.engines.deepspeed.launch import on_ranks
from tests.train import plain, runs
from tests.train.runs import export
from tests.train.test_architectures import write_model
from tests.train.test_config import from_yaml
from tests.train.test_training import examples, mean_loss

AUTOTP = Path(__file__).with_name("autotp.json")
TARGETS = ["down_proj", "q_proj", "v_proj"]
LORA = ["--lora.r", 3, "--lora.alpha", 5, "--lora.target_modules", *TARGETS]


@pytest.mark.parametrize("typed", [["b", "a"], ["a,b"], ["a,", "b"], ["[a, b]"], ['["a","b"]']])
def test_targets_as_people_type_them(typed, tmp_path):
    config = parse_config(["--lora.target_modules", *typed, "--lora.r", "4"])
    same = from_yaml(tmp_path, "lora: {r: 4, alpha: 8, target_modules: [a, b]}")
    assert config.lora.adapters() == {"r": 4, "alpha": 8, "target_modules": ["a", "b"]}
    assert same.lora.adapters() == config.lora.adapters()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora --engine megatron", "--lora needs --engine deepspeed"),
        pytest.param(f"--lora --deepspeed_config {AUTOTP}", "with tensor_parallel", id="autotp"),
        ("--lora.r 0", "lora.r must be"),
        ("--lora.alpha .nan", "lora.alpha must be"),
        ("--lora.target_modules ,", "lora.target_modules must be"),
        ("--lora.target_modules all-linear a", "all-linear alone"),
    ],
)
def test_refusals_before_anything_is_loaded(flags, message):
    with pytest.raises(ScaleBemaError, match=message):
        resolve(parse_config(flags.split(maxsplit=2)), 2, None)


def test_adapters_given_as_the_model_point_to_the_merged_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ScaleBemaError, match=r"holds LoRA adapters.*merged/"):
        model_config(str(tmp_path))


@pytest.mark.slow
def test_a_model_that_peft_cannot_adapt_whole_lists_its_layers():
    from transformers import MambaConfig, MambaForCausalLM

    model = MambaForCausalLM(MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1))
    with pytest.raises(ScaleBemaError, match=r"all-linear: .* in_proj, x_proj, dt_proj, out_proj"):
        add_adapters(model, parse_config(["--lora"]))


def plain_loop(inputs):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(inputs / "model")
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, target_modules=TARGETS))
    losses, trajectory = plain.train(model, inputs, [0.01] * 6, 5)
    return losses, [{k.replace(".default", ""): v for k, v in at.items()} for at in trajectory]


@pytest.fixture(scope="module")
def expected(inputs):
    return on_ranks(1, plain_loop, inputs)[0]


def losses_as_users_load_them(inputs, adapter, merged, numbers):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    whole, report = AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values()) and not (merged / "adapter_config.json").exists()
    models = AutoPeftModelForCausalLM.from_pretrained(adapter), whole
    rows = [row for number, row in enumerate(examples(inputs, "eval")) if number in numbers]
    return [mean_loss(model.float().eval(), rows).item() for model in models]


@pytest.mark.slow
@pytest.mark.parametrize(("killed", "resumed"), [(3, 2), (0, 3)])
def test_killed_and_resumed_under_another_stage(killed, resumed, inputs, expected, tmp_path):
    argv = runs.flags(inputs, tmp_path, *LORA, "--bema.update_freq=2", "--bema.tune_examples=4")
    plain.kill_in(4, [*argv, "--zero_stage", killed, "--activation_checkpointing"])
    runs.run(2, [*argv, "--zero_stage", resumed])
    losses, trajectory = expected
    assert [*runs.curve(tmp_path, "train/loss").values()] == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(runs.weights(tmp_path / "model"), trajectory[-1], rtol=0, atol=2e-5)
    mix = runs.record(tmp_path / "bema")["mix"]
    assert "gamma=3.power" in mix
    runs.assert_weights(tmp_path / "bema", oracle.mix(trajectory, mix, update_freq=2), 2e-5)
    # The base model's own stop token is not the one that ends the data's responses.
    for merged in (tmp_path / "merged", export(tmp_path, tmp_path / "out", "--merge_adapter")):
        assert len(json.loads((merged / "generation_config.json").read_text())["eos_token_id"]) == 2
    # A checkpoint holds only adapters: the masters, Adam's two moments and four averages.
    stored = [
        values.nbytes
        for file in (tmp_path / "checkpoints/step-00000006").rglob("*.safetensors")
        for name, values in load_file(file).items()
        if not name.startswith("fingerprint/")
    ]
    assert sum(stored) == 7 * sum(values.nbytes for values in trajectory[-1].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("gpt2", ["--bema", "--bema.tune_examples=4"]),
        ("mixtral", []),
        ("mixtral", ["--lora.target_modules", "gate"]),
        ("gemma3_text", ["--bema", "--bema.tune_examples=4", "--precision", "bf16"]),
    ],
)
def test_adapters_and_the_merged_model_load_with_the_loss_seen(kind, more, inputs, tmp_path):
    on_ranks(1, write_model, kind, tmp_path / "base")
    run = tmp_path / "run"
    more = ["--model", "base", "--lora", "--steps", 3, *more]
    held_out = runs.run(2, runs.flags(inputs, run, *more), cwd=tmp_path)
    folder, loss, numbers, choice = "model", held_out["live"], range(7), ["--weights=live"]
    if "--bema" in more:
        verdict = runs.record(run / "bema")["verdict"]
        assert verdict["folder"] == "merged"
        loss = verdict["test"]["live" if verdict["rejected"] else "score"]
        folder, choice = "bema", []
        numbers = HeldOut(7, score=None, selection_examples=4).splits().test
    (losses,) = on_ranks(
        1, losses_as_users_load_them, inputs, run / folder, run / "merged", numbers
    )
    assert losses == pytest.approx([loss] * 2, abs=0.01 if "bf16" in more else 1e-5)

    runs.assert_same_weights(export(run, tmp_path / "adapter", *choice), run / folder)
    merged = export(run, tmp_path / "merged", *choice, "--merge_adapter")
    runs.assert_same_weights(merged, run / "merged")
    for ours, theirs in ((tmp_path / "adapter", run / folder), (merged, run / "merged")):
        assert {p.name for p in ours.iterdir()} == {p.name for p in theirs.iterdir()}


def launch_each(commands):
    return [str(runs.launch(argv)) for argv in commands]


@pytest.mark.slow
def test_other_adapters_and_another_base_are_refused(inputs, whole, tmp_path, capsys):
    base, run = shutil.copytree(inputs / "model", tmp_path / "base"), tmp_path / "run"
    argv = runs.flags(inputs, run, "--model", base)
    runs.run(1, [*argv, "--lora", "--exit_after_steps", 1])
    weights = {name: tensor.clone() for name, tensor in runs.weights(base).items()}
    weights["model.norm.weight"][3] += 0.1
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    new = runs.flags(inputs, tmp_path / "new")
    cases = {
        "are not those on which the adapters": [*argv, "--lora"],
        "lora.r was 16 and is now 4": [*argv, "--lora.r", 4],
        "it had --lora": argv,
        "it had no --lora": [*new, "--lora", "--resume_from", whole],
        "'k_porj', which names no layer": [*new, "--lora.target_modules", "q_proj", "k_porj"],
        "the output layer stay frozen": [*new, "--lora.target_modules", "lm_head"],
        "PEFT refuses lora.target_modules": [*new, "--lora.target_modules", "norm"],
    }
    for messages in on_ranks(2, launch_each, [*cases.values()]):
        for part, message in zip(cases, messages, strict=True):
            assert part in message
    for folder, part in ((run, "are not those on which"), (whole, "nothing to merge")):
        flags = ["--output_dir", str(tmp_path / "out"), "--weights=live", "--merge_adapter"]
        assert cli(["export", str(folder), *flags]) == 2
        assert part in capsys.readouterr().err
