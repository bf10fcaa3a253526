"""`scale-bema average` on what a real `transformers.Trainer` has saved."""

import json
import shutil

import pytest
import torch

from tests.posthoc.folders import assert_close, average, expected, record, refusal, weights, write
from tests.posthoc.sharded import loaded

pytestmark = pytest.mark.slow


def train(model, folder, rows=None, **more):
    """Saves checkpoints 0, 3, …, 12. Returns the state dict at every step, taken in memory."""
    from transformers import Trainer, TrainerCallback

    from tests.integrations.transformers import trainers

    trajectory = []

    class Recorder(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            trajectory.append({key: value.clone() for key, value in model.state_dict().items()})

        on_train_begin = on_step_end

    args = trainers.arguments(folder, max_steps=12, save_strategy="steps", save_steps=3)
    rows = rows or trainers.rows(8, 0)
    trainer = Trainer(model, args, train_dataset=rows, callbacks=[Recorder()], **more)
    trainer.save_model(folder / "checkpoint-0")
    trainer.train()
    return trajectory


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A run with tied embeddings, whose θ₀ lies beside it in several files."""
    from scale_bema.data.embedded import embedded_tokenizer
    from tests.integrations.transformers.trainers import tiny_model

    folder = tmp_path_factory.mktemp("llama")
    tiny_model().save_pretrained(folder / "base", max_shard_size="2KB")
    trajectory = train(tiny_model(), folder / "run", processing_class=embedded_tokenizer())
    shutil.rmtree(folder / "run/checkpoint-0")
    return folder, expected(trajectory, update_freq=3)


def test_transformers_loads_the_result_with_its_tokenizer(llama, tmp_path):
    from transformers import AutoTokenizer

    folder, wanted = llama
    run, out = shutil.copytree(folder / "run", tmp_path / "run"), tmp_path / "out"
    for name in ("additional_chat_templates/tools.jinja", "global_step12/rank_0.pt", "latest"):
        (run / "checkpoint-12" / name).parent.mkdir(exist_ok=True)
        (run / "checkpoint-12" / name).touch()
    average(run, out, initial=folder / "base")
    model = loaded(out)
    assert_close(model.state_dict(), wanted)
    assert model.generation_config.temperature == 0.3
    assert len(AutoTokenizer.from_pretrained(out)) == 258
    assert {path.name for path in out.iterdir()} == {
        *("model.safetensors", "config.json", "generation_config.json", "scale_bema.json"),
        *("tokenizer.json", "tokenizer_config.json", "additional_chat_templates"),
    }


def test_a_mean_of_renamed_checkpoints_takes_their_steps_from_the_trainer(llama, tmp_path):
    listed = [
        shutil.copytree(llama[0] / f"run/checkpoint-{step}", tmp_path / name)
        for name, step in {"old": 6, "new": 12}.items()
    ]
    average(listed, tmp_path / "out", method="mean")
    old, new = (loaded(folder).state_dict() for folder in listed)
    wanted = {key: (old[key].double() + new[key].double()) / 2 for key in new}
    assert_close(loaded(tmp_path / "out").state_dict(), wanted)
    assert record(tmp_path / "out")["checkpoints"] == [6, 12]


@pytest.mark.parametrize("form", ["both names", "head only", "no prefix"])
def test_an_initial_model_with_other_names(llama, form, tmp_path):
    folder, wanted = llama
    base = weights(folder / "base")
    if form == "no prefix":
        base = {key.removeprefix("model."): value for key, value in base.items()}
    else:
        base["lm_head.weight"] = base["model.embed_tokens.weight"].clone()
    if form == "head only":
        del base["model.embed_tokens.weight"]
    average(folder / "run", tmp_path / "out", initial=write(tmp_path / "base", base))
    assert_close(loaded(tmp_path / "out").state_dict(), wanted)


@pytest.mark.parametrize("step", [6, 12])
def test_one_checkpoint_stores_tied_weights_twice(llama, step, tmp_path):
    from safetensors.torch import save_file

    folder, wanted = llama
    run = shutil.copytree(folder / "run", tmp_path / "run")
    tensors = weights(folder / f"run/checkpoint-{step}")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, run / f"checkpoint-{step}/model.safetensors")
    average(run, tmp_path / "out", initial=folder / "base")
    assert_close(loaded(tmp_path / "out").state_dict(), wanted)


def test_a_hub_name_is_found_in_the_cache(llama, tmp_path, monkeypatch):
    from huggingface_hub import constants

    folder, wanted = llama
    repo, commit = tmp_path / "hub/models--someone--base", "a" * 40
    shutil.copytree(folder / "base", repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    average(folder / "run", tmp_path / "out", initial="someone/base")
    assert_close(loaded(tmp_path / "out").state_dict(), wanted)
    said = refusal(folder / "run", "--initial", "someone/else")
    assert "someone/else is not a folder, and could not be fetched" in said


def test_an_initial_model_with_a_smaller_vocabulary(llama, tmp_path):
    base = weights(llama[0] / "base") | {"model.embed_tokens.weight": torch.ones(256, 8)}
    said = refusal(llama[0] / "run", "--initial", write(tmp_path / "base", base))
    assert "shape (256, 8), not (258, 8)" in said and "--update_after 3" in said


def test_peft_loads_an_averaged_adapter(llama, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    base, run = llama[0] / "base", tmp_path / "run"
    model = get_peft_model(loaded(base), LoraConfig(r=2, task_type="CAUSAL_LM"))
    trajectory = train(model, run)
    average(run, tmp_path / "out", max_file_bytes=1)
    result = PeftModel.from_pretrained(loaded(base), tmp_path / "out")
    assert_close(result.state_dict(), expected(trajectory, update_freq=3))

    said = refusal(run, "--initial", base)
    assert "it holds a whole model" in said and "trainer.save_model" in said
    shutil.rmtree(run / "checkpoint-0")
    assert "trainer.save_model" in refusal(run)
    config = run / "checkpoint-6/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 64}))
    assert "checkpoint-6 does not match checkpoint-12: its lora_alpha is 64" in refusal(
        run, "--update_after", 3
    )


class Normed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)

    def forward(self, x):
        return {"loss": (self.norm(self.linear(x)) - x).square().mean()}


def test_batch_norm_statistics_are_the_last_checkpoints(tmp_path):
    torch.manual_seed(0)
    model = Normed()
    trajectory = train(model, tmp_path / "run", [{"x": row} for row in torch.randn(8, 3)])
    result = average(tmp_path / "run", tmp_path / "out")
    assert_close(result, expected(trajectory, update_freq=3) | dict(model.named_buffers()))
    assert result["norm.num_batches_tracked"].dtype is torch.int64


def test_buffers_are_known_from_the_models_class(tmp_path):
    """BART's `final_logits_bias` is a floating-point buffer that no list of names has."""
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {"vocab_size": 9, "d_model": 16, "encoder_ffn_dim": 4, "decoder_ffn_dim": 4}
    model = BartForConditionalGeneration(BartConfig(**sizes, encoder_layers=1, decoder_layers=1))
    for step in (0, 90):
        for tensor in model.state_dict().values():
            tensor.fill_(step)
        model.save_pretrained(tmp_path / f"checkpoint-{step}")
    result = average(tmp_path, tmp_path / "out", method="ema")
    assert result.pop("final_logits_bias").unique().tolist() == [90]
    assert_close(result, dict.fromkeys(result, 9.0))
