"""Layouts and architectures are judged from the config alone."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.engines.megatron.hf_names import HuggingFaceNames, tensor_shapes
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.parallel.layout import Layout
from scale_bema.sharding.shard import Shard
from scale_bema.train.backends.megatron.settings import (
    MegatronSettings,
    uses_transformer_engine,
)
from scale_bema.train.config import parse_config
from scale_bema.train.model import model_config
from scale_bema.train.settings import Settings
from tests import ROOT

CONFIGS = ROOT / "configs" / "megatron"


def llama(layers=30, heads=9, kv_heads=3, inner=1536, kind="llama", **options):
    return AutoConfig.for_model(
        kind,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=inner,
        **{"hidden_size": 4 * heads} | options,
    )


def plan_layout(wanted, world_size, model, **shared):
    wanted.complete(Settings(**shared), shared.keys(), [])
    return wanted.layout(world_size, model)


def settings(tp=1, pp=1, vp=None, cp=1, **options):
    return MegatronSettings(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=vp,
        context_parallel_size=cp,
        **options,
    )


@pytest.mark.parametrize(
    ("wanted", "world_size", "numbers", "instead"),
    [
        (settings(tp=2), 2, "=2 does not divide the model's 9 attention heads or 3 KV", (1, 2)),
        (settings(tp=2), 6, "=2 does not divide the model's 9 attention heads", (1, 2)),
        (settings(tp=9), 9, "=9 does not divide the model's 3 KV heads or 1536 MLP", (3, 3)),
        (settings(pp=4), 4, "=4 does not divide the model's 30 layers", (1, 2)),
        (settings(pp=2, vp=2), 2, "=2 does not divide the model's 30 layers", (1, 2)),
        (settings(tp=3, pp=2), 3, "must be a multiple of 6, and it is 3", (3, 1)),
        (settings(vp=3), 1, "needs a pipeline_model_parallel_size of 2", (1, 1)),
    ],
)
def test_a_refusal_has_the_numbers_and_a_layout(wanted, world_size, numbers, instead):
    with pytest.raises(InputError, match=numbers) as caught:
        plan_layout(wanted, world_size, llama())
    flags = "--tensor-model-parallel-size {} --pipeline-model-parallel-size {}".format(*instead)
    assert flags in str(caught.value)


sizes = st.integers(1, 8)


@given(sizes, sizes, sizes, st.integers(1, 3), st.integers(1, 48), st.integers(1, 24), sizes)
def test_the_suggested_layout_works(tp, pp, vp, cp, world_size, layers, kv_heads):
    model, wanted = llama(layers, 2 * kv_heads, kv_heads, inner=36), settings(tp, pp, vp, cp)
    try:
        plan_layout(wanted, world_size, model)
    except InputError as error:
        for flag, value in re.findall(r"--([a-z-]+) (\d+)", str(error)):
            setattr(wanted, flag.replace("-", "_"), int(value))
    layout = plan_layout(wanted, world_size, model)
    assert layout.data * layout.tensor * layout.pipeline * layout.context == world_size
    assert kv_heads % layout.tensor == 36 % layout.tensor == 0
    assert layers % (layout.pipeline * wanted.virtual_pipeline_model_parallel_size) == 0


@pytest.mark.parametrize(
    ("wanted", "complaint"),
    [
        (settings(tp=0), "tensor_model_parallel_size must be at least 1, not 0"),
        (settings(make_vocab_size_divisible_by=-8), "make_vocab_size_divisible_by must be"),
        (settings(overlap_param_gather=True), "needs use_distributed_optimizer"),
        (settings(recompute_granularity="selective"), "Set one"),
    ],
)
def test_contradictory_settings(wanted, complaint):
    with pytest.raises(InputError, match=complaint):
        plan_layout(wanted, 1, llama(), activation_checkpointing=True)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"kind": "qwen3_moe"}, "qwen3_moe"),
        ({"kind": "mistral"}, "mistral"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"kind": "qwen2", "use_sliding_window": True, "max_window_layers": 2}, "sliding-window"),
    ],
)
def test_other_architectures_are_refused_by_name(options, name):
    with pytest.raises(UnsupportedError, match=name):
        plan_layout(settings(), 1, llama(**options))


def test_transformer_engine_is_used_wherever_it_can_be():
    def uses(usable=True, model=None, precision="bf16", **options):
        architecture = Architecture.of(model or llama())
        return uses_transformer_engine(settings(**options), precision, architecture, usable=usable)

    assert uses() and uses(model=llama(kind="qwen2")) and uses(cp=2, precision="bf16")
    assert not uses(usable=False) and not uses(transformer_impl="local")
    with pytest.raises(InputError, match="needs a GPU"):
        uses(usable=False, transformer_impl="transformer_engine")
    for unfit in ({"cp": 2, "precision": "fp32"}, {"model": llama(mlp_bias=True)}):
        assert not uses(**unfit)
        with pytest.raises(UnsupportedError, match="needs transformer_impl=local"):
            uses(transformer_impl="transformer_engine", **unfit)


@given(st.sampled_from(["llama", "qwen2", "qwen3"]), st.booleans(), st.booleans(), st.booleans())
def test_the_expected_tensors_are_those_of_transformers(kind, tied, attention_bias, mlp_bias):
    options = {"tie_word_embeddings": tied, "attention_bias": attention_bias, "mlp_bias": mlp_bias}
    config = llama(layers=2, kind=kind, head_dim=6, **options)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    expected = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    assert tensor_shapes(Architecture.of(config)) == expected


@given(st.integers(1, 4), st.integers(1, 3), st.data())
def test_any_rows_of_a_fused_matrix_keep_their_values(kv_heads, per_group, data):
    config = llama(layers=1, heads=kv_heads * per_group, kv_heads=kv_heads, head_dim=2)
    width = config.hidden_size
    parts = {n: torch.randn(kv_heads, 2 * (per_group if n == "q" else 1), width) for n in "qkv"}
    fused = torch.cat([*parts.values()], dim=1).flatten(0, 1)
    top = data.draw(st.integers(0, len(fused) - 1))
    local = fused[top : data.draw(st.integers(top + 1, len(fused)))]
    key = "decoder.layers.0.self_attention.linear_qkv.weight"
    shards = HuggingFaceNames(Architecture.of(config))(
        [Shard(key, tuple(fused.shape), (top, 0), tuple(local.shape))]
    )
    assert sum(shard.numel for shard in shards) == local.numel()
    for shard in shards:
        whole = parts[shard.key.split(".")[-2][0]].flatten(0, 1)
        assert torch.equal(shard.view(local), whole.narrow(0, shard.offset[0], shard.size[0]))


MODELS = {
    None: model_config(None),
    "meta-llama/Llama-3.1-8B": llama(32, 32, 8, 14336, hidden_size=4096),
    "meta-llama/Llama-3.1-70B": llama(80, 64, 8, 28672, hidden_size=8192),
}
SHIPPED = {
    "cp2": Layout(2, context=2),
    "llama3_70b": Layout(64, tensor=8, pipeline=4, sequence_parallel=True),
    "llama3_8b": Layout(8, tensor=2, sequence_parallel=True),
    "pp2_virtual": Layout(2, pipeline=2),
    "tp2_dp2": Layout(4, tensor=2, sequence_parallel=True),
    "tp2_pp2": Layout(4, tensor=2, pipeline=2),
}


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_config_fits_the_command_in_its_header(path):
    launcher = re.findall(r"--(?:nnodes|nproc_per_node) (\d+)", path.read_text())
    world_size = int(torch.tensor([*map(int, launcher)]).prod())
    config = parse_config(["--config", str(path)])
    layout = plan_layout(config.backend, world_size, MODELS[config.model])
    assert layout == SHIPPED[path.stem]
    stages = layout.pipeline if config.backend.virtual_pipeline_model_parallel_size else 1
    assert config.global_batch_size % (layout.data * config.micro_batch_size * stages) == 0
