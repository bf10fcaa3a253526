"""`scale-bema export` against `bema.export`, for what is saved in one process."""

import copy
import json
import os
import shutil
import sys
from contextlib import nullcontext
from types import ModuleType

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_model
from torch import nn

from scale_bema import BEMAConfig, attach
from scale_bema.cli.main import main
from tests import SAMPLES
from tests.posthoc.folders import (
    as_the_last_release_saved,
    assert_exports,
    average,
    export,
    record,
    weights,
)
from tests.posthoc.sharded import PICKLE

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
RELEASES = {"this release": nullcontext, "the last release": as_the_last_release_saved}


class Net(nn.Module):
    """With a tie, a frozen layer and BatchNorm's statistics."""

    def __init__(self):
        super().__init__()
        self.one, self.another = nn.Linear(4, 4), nn.Linear(4, 4)
        self.norm, self.frozen = nn.BatchNorm1d(4), nn.Linear(4, 4).requires_grad_(False)
        self.another.weight = self.one.weight

    def forward(self, x):
        return (self.frozen(self.another(self.norm(self.one(x)))) - x).square().mean()


def trained(steps=5, seed=0):
    torch.manual_seed(seed)
    model = Net()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.05)
    bema = attach(model, BEMAConfig(update_freq=2), optimizer=optimizer)
    for _ in range(steps):
        model(torch.randn(8, 4)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer, bema


def one_file(folder, model, optimizer, bema):
    # The other model comes first, and has the same names.
    state = {"teacher": Net().state_dict(), "student": model.state_dict()}
    torch.save(state | {"opt": optimizer.state_dict(), "avg": bema.state_dict()}, folder / "all.pt")
    return folder / "all.pt"


def two_files(folder, model, optimizer, bema):
    torch.save(nn.ModuleDict({"module": model}).state_dict(), folder / "weights.pt")  # as of DDP
    torch.save(bema.state_dict(), folder / "bema.pt")
    return folder


def a_store(folder, model, optimizer, bema):
    save_model(model, folder / "model.safetensors")  # it keeps `another.weight` of the tie
    bema.save(folder / "average")
    return folder / "average"


def with_dcp(folder, model, optimizer, bema):
    dcp.save({**model.state_dict(), "bema": bema}, checkpoint_id=folder)
    return folder


@pytest.mark.parametrize(
    ("save", "release"),
    [(a_store, "this release")]
    + [(s, r) for s in (one_file, two_files, with_dcp) for r in RELEASES],
)
def test_a_loop_of_ones_own(save, release, tmp_path):
    model, optimizer, bema = trained()
    (tmp_path / "saved").mkdir()
    checkpoint = save(tmp_path / "saved", model, optimizer, bema)
    for name in ("bema", "standard", "live"):
        bema.export(tmp_path / name, name)
        with RELEASES[release]():
            assert_exports(checkpoint, tmp_path / name, PICKLE, f"--weights={name}")


@pytest.mark.parametrize("suffix", ["", ".pt"])
def test_both_commands_find_the_newest_finished_checkpoint_of_one_run(suffix, tmp_path):
    run = tmp_path / "runs/a"
    run.mkdir(parents=True)
    for step in (3, 5, 7):
        model, _, bema = trained(step)
        if suffix:
            state = {"model": model.state_dict(), "bema": bema.state_dict()}
            torch.save(state, run / f"step-{step}.pt")
        else:
            (run / f"step-{step}").mkdir()
            a_store(run / f"step-{step}", model, None, bema)
    if suffix:
        os.truncate(run / "step-7.pt", 1000)
    else:
        shutil.rmtree(run / "step-7/average")
    for name in ("export", "average"):
        assert main([name, str(run.parent), PICKLE, f"--output_dir={tmp_path / name}"]) == 0
        assert record(tmp_path / name)["step"] == 5
    shutil.copytree(run, run.with_name("b"))
    status, said = export(run.parent, tmp_path / "refused", PICKLE)
    assert status == 2 and "holds several runs" in said


@pytest.mark.slow
def test_a_given_config_keeps_a_tie(tmp_path):
    model = llama()
    model.config.tie_word_embeddings, model.lm_head.weight = True, model.model.embed_tokens.weight
    optimizer = torch.optim.SGD(model.parameters(), 1)
    bema = attach(model, BEMAConfig(gamma=0), optimizer=optimizer)
    for tokens in torch.arange(12).view(3, 1, 4):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    torch.save({"model": model.state_dict(), "bema": bema.state_dict()}, tmp_path / "last.pt")
    bema.export(tmp_path / "wanted")
    config = f"--hf_config={tmp_path / 'wanted'}"
    assert_exports(tmp_path / "last.pt", tmp_path / "wanted", PICKLE, config)


def test_the_training_scripts_classes_are_not_needed(tmp_path):
    model, _, bema = trained()
    script = sys.modules["script"] = ModuleType("script")
    script.Settings = type("Settings", (), {"__module__": "script"})
    state = {"model": model.state_dict(), "bema": bema.state_dict(), "settings": script.Settings()}
    torch.save(state, tmp_path / "last.pt")
    del sys.modules["script"]
    bema.export(tmp_path / "wanted")
    assert_exports(tmp_path / "last.pt", tmp_path / "wanted", PICKLE)


def test_what_is_refused(tmp_path):
    model, _, bema = trained()
    state, bare = (
        bema.state_dict(),
        {k: v for k, v in model.state_dict().items() if "frozen" not in k},
    )
    for saved, flags, cause in [
        ({"model": trained(4)[0].state_dict(), "bema": state}, [PICKLE], "holds other weights"),
        ({"model": nn.Linear(2, 2).state_dict(), "bema": state}, [PICKLE], "the state's names"),
        ({"model": bare, "bema": state}, [PICKLE], "saved without frozen.weight"),
        ({"model": model.state_dict()}, [PICKLE], "holds no BEMA state"),
        ({"model": model.state_dict(), "bema": state}, [], "pass --allow_pickle"),
        ({"model": model.state_dict(), "bema": state}, [PICKLE, "--step=4"], "one of step 5"),
        ({"model": model.state_dict(), "bema": state}, [PICKLE, "--format=megatron"], "is not one"),
        ({"model": model.state_dict(), "bema": state}, [PICKLE, "--merge_adapter"], "PEFT's"),
    ]:
        torch.save(saved, tmp_path / "last.pt")
        status, said = export(tmp_path / "last.pt", tmp_path / "out", *flags)
        assert status == 2 and cause in said
        assert [path.name for path in tmp_path.iterdir()] == ["last.pt"]


def llama(folder=None):
    from tests.integrations.transformers.trainers import tiny_model

    return tiny_model()


def published(folder, model):
    from scale_bema.data.embedded import embedded_tokenizer

    model.save_pretrained(folder)
    embedded_tokenizer().save_pretrained(folder)
    return type(model).from_pretrained(folder)


def experts(folder):
    """Transformers fuses them as it loads, and splits them as it saves."""
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    sizes = {"hidden_size": 8, "moe_intermediate_size": 6, "num_experts": 3, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
    config = Qwen3MoeConfig(num_hidden_layers=1, experts_implementation="eager", **sizes, **heads)
    model = published(folder, AutoModelForCausalLM.from_config(config))
    model.set_experts_implementation("eager")
    return model


def lora(folder):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, task_type="CAUSAL_LM", modules_to_save=["norm"])
    return get_peft_model(published(folder, llama(folder)), config)


@pytest.mark.slow
@pytest.mark.parametrize("build", [llama, experts, lora])
def test_a_run_of_transformers_trainer(build, tmp_path):
    from tests.integrations.transformers.trainers import callback, rows, trainer

    run, hook = tmp_path / "run", callback()
    settings = {"save_strategy": "steps", "save_steps": 3, "eval_dataset": rows(64, seed=2)}
    trainer(run, [hook], build(tmp_path / "base"), **settings).train()
    assert_exports(run, run / "bema")
    hook.bema.export(tmp_path / "standard", "standard")
    with as_the_last_release_saved():
        assert_exports(run, tmp_path / "standard", "--weights=standard", same_files=build is llama)

    status, said = export(run, run / "bema", "--step=3")
    assert status == 2 and "holds what a run has shipped" in said
    assert export(run, tmp_path / "third", "--step=3")[0] == 0
    assert record(tmp_path / "third")["step"] == 3
    (run / "checkpoint-6/trainer_state.json").unlink()
    assert "checkpoint-6, which is not finished" in assert_exports(run, tmp_path / "third")


@pytest.mark.slow
def test_a_lightning_checkpoint_whose_state_dict_is_the_average(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from scale_bema.integrations.lightning import BEMACallback
    from tests.integrations.lightning.runs import Module, fit

    hook = BEMACallback(2, tune=False)
    fit(tmp_path / "run", Module(), hook, ModelCheckpoint(monitor="val_loss", save_top_k=-1))
    for name in ("bema", "standard", "live"):
        hook.bema.export(tmp_path / name, name)
        assert_exports(tmp_path / "run", tmp_path / name, PICKLE, f"--weights={name}")
    merged = average(tmp_path / "run", tmp_path / "merged", PICKLE, method="mean", last=1)
    torch.testing.assert_close(merged, weights(tmp_path / "live"))


@pytest.mark.parametrize(
    ("checkpoint", "step"),
    [("callback-v1/checkpoint-5", 5), ("callback-v2/out", 5), ("lightning-v1/last.ckpt", None)],
)
@pytest.mark.slow
def test_the_checkpoints_of_earlier_releases(checkpoint, step, tmp_path):
    """Standard BEMA is the EMA plus α·(θ − θ₀), and these files hold all three."""
    if step:
        folder = SAMPLES / checkpoint.removesuffix("/checkpoint-5") / "checkpoint-5"
        stored = weights(folder / "bema_state")
        state = {key.partition("@")[0]: tensor for key, tensor in stored.items()}
        live = weights(folder)
    else:
        saved = torch.load(SAMPLES / checkpoint)
        groups = saved["callbacks"]["BEMACallback"]["state"]["tensors"]
        state = {f"{name}/{key}": t for name, group in groups.items() for key, t in group.items()}
        live = saved["state_dict"]
    assert export(SAMPLES / checkpoint, tmp_path, PICKLE, "--weights=standard")[0] == 0
    alpha = record(tmp_path)["alpha"]
    wanted = {k: state[f"ema/{k}"] + alpha * (t - state[f"theta0/{k}"]) for k, t in live.items()}
    torch.testing.assert_close(weights(tmp_path), wanted)


@pytest.mark.slow
def test_a_base_model_that_trained_on_chats_stops_at_the_end_of_a_turn(tmp_path):
    from transformers import AutoTokenizer

    with pytest.warns(UserWarning, match=r"also has <\|user\|>, <\|tool\|>"):
        assert export(SAMPLES / "chat-run-v1/run", tmp_path)[0] == 0
    ids = json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"]
    tokens = AutoTokenizer.from_pretrained(tmp_path).convert_ids_to_tokens(ids)
    assert tokens == ["<|endoftext|>", "<|user|>", "<|tool|>"]


class OwnLoRA(nn.Linear):
    """Like DeepSpeed-Chat's: the frozen weight keeps its name, beside two that are trained."""

    def __init__(self, base):
        super().__init__(base.in_features, base.out_features, bias=False)
        self.weight = base.weight
        self.right = nn.Parameter(torch.randn(base.in_features, 2))
        self.left = nn.Parameter(torch.zeros(2, base.out_features))

    def forward(self, x):
        return super().forward(x) + x @ self.right @ self.left


@pytest.mark.slow
def test_an_export_that_would_load_as_another_model_is_refused(tmp_path):
    from scale_bema.errors import UnsupportedError
    from tests.integrations.transformers.trainers import callback, trainer

    model = llama().requires_grad_(False)
    mlp = model.model.layers[0].mlp
    mlp.up_proj = OwnLoRA(mlp.up_proj)
    cause = "LlamaForCausalLM does not know, and so would drop, 2 trained tensor"
    with pytest.raises(UnsupportedError, match=cause):
        trainer(tmp_path / "run", [callback()], copy.deepcopy(model)).train()

    optimizer = torch.optim.SGD([mlp.up_proj.right, mlp.up_proj.left], 0.1)
    bema = attach(model, optimizer=optimizer)
    model(tokens := torch.arange(6)[None], labels=tokens).loss.backward()
    optimizer.step()
    with pytest.raises(UnsupportedError, match=cause):
        bema.export(tmp_path / "out")
    assert "model.layers.0.mlp.up_proj.left" in dict(bema.named_tensors())

    model.save_pretrained(tmp_path / "folder")
    bema.save(tmp_path / "folder/bema_state")
    dcp.save({"model": model.state_dict(), "bema": bema}, checkpoint_id=tmp_path / "sharded")
    shutil.copy(tmp_path / "folder/config.json", tmp_path / "config.json")
    for release in RELEASES.values():
        for name, *flags in (["folder"], ["sharded", PICKLE, f"--hf_config={tmp_path}"]):
            with release():
                status, said = export(tmp_path / name, tmp_path / "out", *flags)
            assert status == 2 and cause in said and not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["export", "average"])
def test_model_key_chooses_between_models_that_each_kept_an_average(command, tmp_path, capsys):
    runs = {name: trained(seed=seed) for seed, name in enumerate(("first", "second", "plain"))}
    saved = {name: model.state_dict() for name, (model, *_) in runs.items()}
    saved |= {f"{name}_bema": runs[name][2].state_dict() for name in ("first", "second")}
    (tmp_path / "run").mkdir()
    torch.save(saved, tmp_path / "run/step-5.pt")
    argv = [command, str(tmp_path / "run"), PICKLE, f"--output_dir={tmp_path / 'out'}"]

    assert main([*argv, "--model_key=plain"]) == 2
    assert "under --model_key plain" in capsys.readouterr().err
    assert main([*argv, "--model_key=second"]) == 0
    wanted = dict(runs["second"][2].named_tensors())
    torch.testing.assert_close(weights(tmp_path / "out"), wanted, rtol=0, atol=0)
