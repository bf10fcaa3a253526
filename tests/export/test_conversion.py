"""Exports have the names and values that the model's own `save_pretrained` writes."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, Trainer
from transformers import core_model_loading as loading

from scale_bema.checkpoint import tensor_file
from scale_bema.errors import UnsupportedError
from scale_bema.export.conversion import to_disk_layout
from scale_bema.export.tensors import read_whole
from scale_bema.sharding.shard import LazyShard, Shard
from tests.contract.suite import exported, streamed
from tests.export.models import EXPERTS, assert_equal, build, fine_tune, publish, unet
from tests.integrations.transformers.trainers import arguments, rows, standard
from tests.posthoc.folders import average

pytestmark = pytest.mark.slow

MODELS = {
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4},
    "gpt_neox": {},
    "llama": {"tie_word_embeddings": True},
}


@pytest.mark.parametrize("model_type", MODELS)
def test_the_files_and_the_stream_are_save_pretraineds(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "BLOCK_BYTES", 300)
    model = publish(tmp_path / "source", model_type, **MODELS[model_type])
    bema = fine_tune(model)
    bema.export(tmp_path / "export", max_file_bytes=9000)
    with bema.swapped():
        model.save_pretrained(tmp_path / "expected")
    assert_equal(exported(tmp_path / "export"), exported(tmp_path / "expected"))
    with torch.inference_mode():
        assert_equal(streamed(bema.named_tensors()), exported(tmp_path / "expected"))


def test_each_kind_of_conversion_is_repeated_on_the_values(monkeypatch):
    monkeypatch.setattr(tensor_file, "BLOCK_BYTES", 64)
    model, converter = build(), loading.WeightConverter
    model._weight_conversions = [
        converter("qkv", ["q_proj", "k_proj", "v_proj"], [loading.Chunk(0)]),
        converter("o_t", "o_proj", [loading.Transpose()]),
        converter(["left", "right"], "down_proj", [loading.Concatenate(1)]),
        converter("mixed", ["gate_proj", "up_proj"], [loading.Interleave(0), loading.Chunk(0)]),
        converter("rotated", "lm_head", [loading.PermuteForRope()]),
    ]
    state = model.state_dict()
    tensors = {key: LazyShard.of(Shard.whole(key, t.shape), t) for key, t in state.items()}
    found = {key: read_whole(t) for key, t in to_disk_layout(model, tensors).items()}
    assert_equal(found, loading.revert_weight_conversion(model, state))
    assert "model.layers.1.self_attn.qkv.weight" in found


class OneWay(loading.ConversionOps):
    def convert(self, tensors, target_patterns, **_):
        ((tensor,),) = tensors.values()
        return {target_patterns[0]: tensor / tensor.max().item()}


class ByValues(OneWay):
    reverse_op = property(lambda self: self)


@pytest.mark.parametrize("operation", [OneWay, ByValues])
def test_a_conversion_that_cannot_be_undone_stops_the_job_at_its_start(operation, tmp_path):
    model = build()
    model._weight_conversions = [loading.WeightConverter("scaled", "o_proj", [operation()])]
    trainer = Trainer(model, arguments(tmp_path), train_dataset=rows(16, 1), callbacks=[standard()])
    with pytest.raises(UnsupportedError, match="cannot be undone"):
        trainer.train()
    assert trainer.state.global_step == 0

    bema = fine_tune(model)
    with pytest.raises(UnsupportedError, match="cannot be undone"):
        bema.export(tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_one_experts_matrix_is_read_without_the_others():
    model, sizes = build("mixtral", **EXPERTS), []

    def counted(key, tensor):
        def read(region):
            sizes.append(tensor[region].numel())
            return tensor[region]

        return LazyShard(Shard.whole(key, tensor.shape), tensor.dtype, read)

    tensors = to_disk_layout(model, {k: counted(k, t) for k, t in model.state_dict().items()})
    for matrix in ("w1", "w2", "w3"):
        read_whole(tensors[f"model.layers.1.block_sparse_moe.experts.2.{matrix}.weight"])
    assert sizes == [12 * 16] * 3


def test_a_tie_that_the_config_does_not_declare_is_stored_under_both_names(tmp_path):
    model = build()
    model.lm_head.weight = model.model.embed_tokens.weight
    bema = fine_tune(model)
    bema.export(tmp_path)
    with bema.swapped():
        assert_equal(
            AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict()
        )


def test_average_reads_fused_and_separate_experts_and_writes_separate_ones(tmp_path):
    model = build("mixtral", **EXPERTS)
    for number, name in enumerate(["fused", "separate", "fused too"]):
        for parameter in model.parameters():
            parameter.data.copy_(torch.arange(parameter.numel()).view_as(parameter) + number)
        model.save_pretrained(tmp_path / name, save_original_format=name == "separate")
    folders = [tmp_path / name for name in ("fused", "separate", "fused too")]
    average(folders, tmp_path / "mean", method="mean")
    torch.testing.assert_close(exported(tmp_path / "mean"), exported(tmp_path / "separate"))


@pytest.mark.parametrize("limit", [10**9, 10**4])
def test_diffusers_loads_its_models_export(limit, tmp_path):
    model = unet()
    bema = fine_tune(model, lambda model: model(torch.ones(1, 3, 4, 4), 1).sample.square().mean())
    # As an earlier release left it.
    save_file({"old": torch.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "scale_bema.json").write_text(json.dumps({"version": 1}))
    bema.export(tmp_path, max_file_bytes=limit)
    with bema.swapped():
        assert_equal(exported(tmp_path), model.state_dict())
        assert_equal(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_diffusers_and_peft_load_an_adapters_export_and_its_average(tmp_path):
    from diffusers import UNet2DConditionModel
    from peft import LoraConfig, PeftModel

    def base():
        torch.manual_seed(0)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        sizes = {"block_out_channels": [8], "norm_num_groups": 2, "cross_attention_dim": 8}
        return UNet2DConditionModel(4, layers_per_block=1, attention_head_dim=2, **blocks, **sizes)

    inputs = torch.linspace(-1, 1, 64).view(1, 4, 4, 4), 1, torch.ones(1, 2, 8)
    model = base()
    model.add_adapter(LoraConfig(r=2, lora_alpha=6, target_modules=["to_v", "conv1"]))
    bema = fine_tune(model, lambda model: model(*inputs).sample.square().mean())
    for name in "ab":
        bema.export(tmp_path / name)
    average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean", method="mean")
    with bema.swapped():
        expected = model(*inputs).sample
    for folder in (tmp_path / "a", tmp_path / "mean"):
        loaded = base()
        loaded.load_lora_adapter(folder, prefix=None, use_safetensors=True)
        for each in (loaded, PeftModel.from_pretrained(base(), folder)):
            torch.testing.assert_close(each(*inputs).sample, expected)
    bema.export(tmp_path / "a", merge_adapter=True)
    assert not (tmp_path / "a/pytorch_lora_weights.safetensors").exists()


def test_diffusers_loads_an_average_of_its_models(tmp_path):
    model = unet()
    model.save_pretrained(tmp_path / "a")
    nn.init.constant_(model.conv_in.bias, 4)
    model.save_pretrained(tmp_path / "b")
    average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean", method="mean")
    found = type(model).from_pretrained(tmp_path / "mean").conv_in.bias
    torch.testing.assert_close(found, (unet().conv_in.bias + 4) / 2)
