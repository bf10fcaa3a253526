"""Exports under a derived config: Transformers must give Megatron's logits, or not be offered."""

import json
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from scale_bema import BEMAConfig
from scale_bema.errors import InputError
from tests.contract import suite
from tests.engines.megatron import jobs
from tests.engines.megatron.launch import launch

pytestmark = pytest.mark.slow

EVERY_STEP = BEMAConfig(update_freq=1)
AUTO = {"hf_config": "auto", "hf_overrides": {"vocab_size": jobs.TOKENS}}


@dataclass(frozen=True)
class Model(jobs.Setup):
    """`model_options` replace the config's defaults, and `gpt_options` are GPTModel's."""

    gpt_options: dict = field(default_factory=dict)
    unfused_norm_names: bool = False
    """Transformer Engine's name for a norm that it cannot fuse, as before a router."""

    def __call__(self):
        return Job(self)


class Job(jobs.MegatronJob):
    def _config(self):
        own = self.setup
        self.setup = replace(own, model_options={}, experts=None, ep=1)
        base = super()._config()
        self.setup = own
        options = {"add_bias_linear": False, "expert_tensor_parallel_size": None}
        options |= {"num_moe_experts": own.experts, "expert_model_parallel_size": own.ep}
        options |= own.model_options
        yarn = {name: options.pop(name) for name in [*options] if name.startswith("yarn_")}
        config = replace(base, **options)
        vars(config).update(yarn)
        return config

    def _model(self, index):
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

        setup, vp_stage = self.setup, index if self.setup.vp else None
        spec = get_gpt_decoder_block_spec(self.config, False, "RMSNorm", vp_stage=vp_stage)
        spec.layer_norm = jobs.Norm
        for layer in (layer.submodules for layer in spec.layer_specs):
            layer.input_layernorm = layer.pre_mlp_layernorm = jobs.Norm
            if self.config.qk_layernorm and setup.sequence_parallel:
                attention = layer.self_attention.submodules
                attention.q_layernorm = attention.k_layernorm = jobs.Norm
            if setup.unfused_norm_names:
                layer.sharded_state_dict_keys_map = {}
        stage = self.groups.get_pipeline_model_parallel_rank()
        model = GPTModel(
            self.config,
            spec,
            setup.vocab,
            jobs.SEQ_LEN,
            pre_process=(stage, index) == (0, 0),
            post_process=(stage, index) == (setup.pp - 1, (setup.vp or 1) - 1),
            share_embeddings_and_output_weights=setup.tied,
            vp_stage=vp_stage,
            **{"position_embedding_type": "rope"} | setup.gpt_options,
        )
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not (setup.frozen and setup.frozen in name))
        return model

    @torch.no_grad()
    def logits(self, tokens):
        """On the last pipeline stage, and None on the others."""
        from megatron.core.pipeline_parallel import get_forward_backward_func

        def forward(batches, chunk):
            output = chunk.eval()(tokens, None, None, runtime_gather_output=True)
            return output, lambda logits, non_loss_data: logits

        outputs = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[None for _ in self.chunks],
            model=self.chunks,
            num_microbatches=self.setup.pp,
            seq_length=jobs.SEQ_LEN,
            micro_batch_size=len(tokens),
            forward_only=True,
            collect_non_loss_data=True,
        )
        return outputs[0][..., : jobs.TOKENS] if outputs else None


def model(experts=None, *, gpt=None, **options):
    own = {name: options.pop(name) for name in [*options] if name in Model.__dataclass_fields__}
    return Model(experts=experts, gpt_options=gpt or {}, model_options=options, **own)


def in_layout(setup, layout):
    sizes = dict(layout)
    expert_tp = {"expert_tensor_parallel_size": sizes.pop("etp", None)}
    return replace(setup, **sizes, model_options=setup.model_options | expert_tp)


YARN = {
    "yarn_rotary_scaling_factor": 4.0,
    "yarn_original_max_position_embeddings": 64,
    "yarn_beta_fast": 8.0,
    "yarn_beta_slow": 1.0,
    "yarn_mscale": 1.0,
    "yarn_mscale_all_dim": 0.0,
    "yarn_correction_range_round_to_int": False,
}
LLAMA3 = {"rope_scaling": True, "rope_scaling_factor": 32.0}
QWEN3 = {"qk_layernorm": True, "kv_channels": 8, "layernorm_epsilon": 1e-2}
FIVE = [
    ("LlamaForCausalLM", model(gpt={"rotary_base": 50})),
    ("Qwen2ForCausalLM", model(add_qkv_bias=True, tied=False)),
    ("Qwen3ForCausalLM", model(**QWEN3, frozen="linear_fc1")),
    ("MixtralForCausalLM", model(4, moe_ffn_hidden_size=12, tied=False)),
    ("Qwen3MoeForCausalLM", model(4, **QWEN3, moe_ffn_hidden_size=12, unfused_norm_names=True)),
]
VARIANTS = [
    ("LlamaForCausalLM", model(add_bias_linear=True, num_query_groups=4)),
    ("LlamaForCausalLM", model(kv_channels=16, gpt=LLAMA3 | {"rotary_base": 500_000})),
    ("LlamaForCausalLM", model(kv_channels=16, gpt=LLAMA3 | {"rotary_base": 2000})),
    ("LlamaForCausalLM", model(gpt={"seq_len_interpolation_factor": 4})),
    ("LlamaForCausalLM", model(softmax_scale=0.5, apply_query_key_layer_scaling=True)),
    ("MistralForCausalLM", model(window_size=(3, 0), tied=False)),
    ("MistralForCausalLM", model(window_size=(2, 0), kv_channels=16, gpt=LLAMA3)),
    ("Qwen2ForCausalLM", model(add_qkv_bias=True, window_size=(2, 0), window_attn_skip_freq=2)),
    ("Qwen3ForCausalLM", model(**QWEN3, **YARN, gpt={"position_embedding_type": "yarn"})),
    ("MixtralForCausalLM", model(4, window_size=(3, 0), moe_router_topk=3, moe_z_loss_coeff=0.1)),
    ("Qwen3MoeForCausalLM", model(4, **QWEN3, moe_router_pre_softmax=True, moe_router_topk=1)),
    ("Qwen3MoeForCausalLM", model(4, **QWEN3, moe_layer_freq=2, moe_ffn_hidden_size=12)),
    ("Qwen3MoeForCausalLM", model(4, **QWEN3, moe_layer_freq=[0, 1], window_size=(3, 0))),
]


def _assert_same_logits(job, bema, folder, class_name):
    from transformers import AutoModelForCausalLM

    suite.train(job, range(2))
    bema.export(folder)
    tokens = torch.randint(jobs.TOKENS, (2, jobs.SEQ_LEN), generator=torch.manual_seed(0))
    with bema.swapped():
        logits = job.logits(tokens)
    if dist.get_rank() == dist.get_world_size() - 1:
        loaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        assert type(loaded).__name__ == class_name
        torch.testing.assert_close(loaded(tokens).logits, logits, atol=2e-5, rtol=0)


def _export_all(cases, layout, folder):
    from megatron.core import parallel_state

    layout = dict(layout)
    parallel_state.initialize_model_parallel(
        layout.get("tp", 1),
        layout.get("pp", 1),
        layout.get("vp"),
        expert_model_parallel_size=layout.get("ep", 1),
        expert_tensor_parallel_size=layout.get("etp"),
    )
    for number, (class_name, setup) in enumerate(cases):
        print(f"Case {number}: {setup}")
        job = in_layout(setup, layout)()
        bema = job.attach(EVERY_STEP, **AUTO)
        _assert_same_logits(job, bema, folder / str(number), class_name)
        config = json.loads((folder / str(number) / "config.json").read_text())
        assert config["architectures"] == [class_name]


SPLIT = {"sequence_parallel": True, "distributed": True}


@pytest.mark.parametrize(
    ("world_size", "layout", "cases"),
    [
        pytest.param(1, {}, FIVE + VARIANTS, id="one-rank"),
        pytest.param(2, {"distributed": True}, FIVE, id="dp2"),
        pytest.param(4, {"tp": 2, "pp": 2, **SPLIT}, FIVE, id="tp2-pp2"),
        pytest.param(4, {"tp": 4}, FIVE[:3], id="more-ranks-than-kv-heads"),
        pytest.param(2, {"pp": 2, "vp": 2}, FIVE[3:], id="pp2-virtual"),
        pytest.param(4, {"tp": 2, "ep": 2, "etp": 2, **SPLIT}, FIVE[3:], id="tp2-ep2-etp2"),
        pytest.param(4, {"tp": 2, "ep": 2, "etp": 1, **SPLIT}, FIVE[3:], id="tp2-ep2-etp1"),
    ],
)
def test_transformers_gives_megatrons_logits(world_size, layout, cases, tmp_path):
    launch(world_size, _export_all, cases, layout, tmp_path)


SIGMOID = {"moe_router_score_function": "sigmoid"}
INEXPRESSIBLE = [
    ("moe_router_score_function='sigmoid'", model(4, **SIGMOID)),
    ("moe_router_enable_expert_bias", model(4, **SIGMOID, moe_router_enable_expert_bias=True)),
    ("moe_shared_expert_intermediate_size", model(4, moe_shared_expert_intermediate_size=8)),
    ("moe_router_topk_scaling_factor", model(4, moe_router_topk_scaling_factor=2.5)),
    ("moe_router_group_topk", model(4, moe_router_num_groups=2, moe_router_group_topk=1)),
    ("moe_expert_capacity_factor", model(4, moe_expert_capacity_factor=1.0)),
    ("'sinkhorn'", model(4, moe_router_load_balancing_type="sinkhorn")),
    ("moe_router_pre_softmax=True", model(4, moe_router_pre_softmax=True)),
    (r"without decoder\.layers\.1\.mlp\.linear_fc1", model(4, moe_layer_freq=2)),
    (r"without .*linear_qkv\.bias", model(4, add_qkv_bias=True)),
    (r"without .*linear_qkv\.bias", model(**QWEN3, add_qkv_bias=True)),
    ("sliding windows", model(4, window_size=(3, 0), window_attn_skip_freq=2)),
    ("sliding windows", model(window_size=(3, 0), window_attn_skip_freq=2)),
    ("sliding windows", model(window_size=(3, 0), add_bias_linear=True)),
    (r"window_size=\(3, 1\)", model(add_qkv_bias=True, window_size=(3, 1))),
    ("mtp_num_layers=1", model(mtp_num_layers=1)),
    ("rotary_interleaved", model(rotary_interleaved=True)),
    ("rotary_percent", model(gpt={"rotary_percent": 0.5})),
    ("rotary frequencies", model(kv_channels=16, gpt=LLAMA3 | {"seq_len_interpolation_factor": 2})),
    ("position_embedding_type", model(gpt={"position_embedding_type": "learned_absolute"})),
    ("no_rope_freq", model(no_rope_freq=2)),
    ("softmax_scale", model(softmax_scale=1.0)),
    ("layernorm_zero_centered_gamma", model(layernorm_zero_centered_gamma=True)),
    ("apply_residual_connection", model(apply_residual_connection_post_layernorm=True)),
    ("activation_func='gelu'", model(activation_func=torch.nn.functional.gelu)),
    ("gated_linear_unit", model(gated_linear_unit=False)),
    ("hidden size", model(num_attention_heads=6, kv_channels=4)),
]


def _assert_megatron_names(job, reason, folder):
    if dist.get_rank():
        bema = job.attach(EVERY_STEP, **AUTO)
    else:
        with pytest.warns(UserWarning, match=f"(?s)Megatron's names.*{reason}"):
            bema = job.attach(EVERY_STEP, **AUTO)
    bema.export(folder, "live")
    assert not (folder / "config.json").exists()
    assert "decoder.final_layernorm.weight" in load_file(folder / "model.safetensors")


def _export_the_inexpressible(folder):
    for number, (reason, setup) in enumerate(INEXPRESSIBLE):
        print(f"Case {number}: {setup}")
        _assert_megatron_names(setup(), reason, folder / str(number))


def test_any_other_model_keeps_megatrons_names_and_is_told_why(tmp_path):
    launch(1, _export_the_inexpressible, tmp_path)


class Doubled(jobs.Norm):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


def _export_with_custom_layers(folder):
    from megatron.core.transformer.enums import AttnMaskType

    custom, bidirectional = model(pp=2)(), model(pp=2)()
    if dist.get_rank() == 1:
        custom.models[0].decoder.final_layernorm.__class__ = Doubled
        attention = bidirectional.models[0].decoder.layers[0].self_attention
        attention.attn_mask_type = AttnMaskType.no_mask
    _assert_megatron_names(custom, "final_layernorm is a Doubled", folder / "custom")
    _assert_megatron_names(bidirectional, "not a causal mask", folder / "bidirectional")


def test_a_custom_layer_on_one_stage_is_noticed_by_all(tmp_path):
    launch(2, _export_with_custom_layers, tmp_path)


def _resume_with_and_without(folder):
    job = model(4)()
    plain = job.attach(EVERY_STEP)
    suite.train(job, range(2))
    plain.save(folder / "plain")
    expected = dict(plain.named_tensors())
    assert "decoder.layers.0.mlp.router.weight" in expected
    plain.detach()

    derived = job.attach(EVERY_STEP, hf_config="auto")
    derived.load(folder / "plain")
    renamed = suite.streamed(derived.named_tensors())
    up = expected["decoder.layers.1.mlp.experts.experts.linear_fc1.weight"][3].chunk(2)[1]
    assert torch.equal(renamed["model.layers.1.block_sparse_moe.experts.3.w3.weight"], up)
    assert len(renamed["model.embed_tokens.weight"]) == job.setup.vocab
    derived.save(folder / "derived")
    derived.detach()

    plain = job.attach(EVERY_STEP)
    plain.load(folder / "derived")
    torch.testing.assert_close(dict(plain.named_tensors()), expected, rtol=0, atol=0)


def test_deriving_a_config_changes_nothing_in_the_saved_state(tmp_path):
    launch(1, _resume_with_and_without, tmp_path)


def _export_under_a_given_config(folder):
    from transformers import MixtralConfig

    def mixtral(**changes):
        sizes = {"hidden_size": jobs.HIDDEN, "intermediate_size": 24, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
        rest = {"rope_theta": 10000.0, "tie_word_embeddings": True, "vocab_size": jobs.TOKENS}
        return MixtralConfig(**sizes | heads | rest | changes)

    with pytest.raises(InputError, match="sigmoid"):
        model(4, **SIGMOID)().attach(EVERY_STEP, hf_config=mixtral())
    job = model(4, distributed=True)()
    for config, complaint in [
        (mixtral(num_experts_per_tok=1), "moe_router_topk=2"),
        (mixtral(sliding_window=4), "sliding windows"),
        ("mistralai/Mixtral-8x7B-v0.1", 'a Transformers config or "auto"'),
    ]:
        with pytest.raises(InputError, match=complaint):
            job.attach(EVERY_STEP, hf_config=config)
    bema = job.attach(EVERY_STEP, hf_config=mixtral())
    _assert_same_logits(job, bema, folder, "MixtralForCausalLM")


def test_a_given_config_may_have_experts(tmp_path):
    launch(2, _export_under_a_given_config, tmp_path / "bema")
