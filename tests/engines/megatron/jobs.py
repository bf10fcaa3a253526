"""A user's own Megatron loop, in any layout.

Whole weights are put together from the modules' own attributes, without the sharded state dict
that the adapter reads. Megatron is imported inside functions, which only ranks call.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

import scale_bema
from tests import DEVICE
from tests.contract import suite

LAYERS, HIDDEN, SEQ_LEN, ROWS, TOKENS = 4, 16, 8, 2, 30


@dataclass(frozen=True)
class Setup:
    """Calling it on a rank builds the job."""

    tp: int = 1
    pp: int = 1
    vp: int | None = None
    ep: int = 1
    experts: int | None = None
    sequence_parallel: bool = False
    distributed: bool = False
    overlap: bool = False
    dtype: torch.dtype = torch.float32
    tied: bool = True
    vocab: int = 32
    dropout: float = 0.0
    frozen: str | None = None
    """Parameters with this in their name are not trained."""
    torch_optimizer: bool = False
    model_options: dict = field(default_factory=dict)
    optimizer_options: dict = field(default_factory=dict)

    def __call__(self):
        return MegatronJob(self)


class Norm(torch.nn.RMSNorm):
    """Megatron's fallback norm refuses sequence parallelism."""

    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel


class MegatronJob(suite.Job):
    def __init__(self, setup):
        from megatron.core import parallel_state, tensor_parallel

        self.setup, self.dtype, self.groups = setup, setup.dtype, parallel_state
        if not parallel_state.model_parallel_is_initialized():
            parallel_state.initialize_model_parallel(
                setup.tp, setup.pp, setup.vp, expert_model_parallel_size=setup.ep
            )
        seed = 7 + 100 * parallel_state.get_pipeline_model_parallel_rank()
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        self.config = self._config()
        self.models = [self._model(index) for index in range(setup.vp or 1)]
        self.chunks = [self._wrap(model) for model in self.models]
        self.optimizer = self._optimizer()
        self.loss_factor = 1.0

    def _config(self):
        from megatron.core.distributed import finalize_model_grads
        from megatron.core.transformer import TransformerConfig

        setup = self.setup
        return TransformerConfig(
            num_layers=LAYERS if setup.vp else 2,
            hidden_size=HIDDEN,
            ffn_hidden_size=24,
            num_attention_heads=4,
            num_query_groups=2,
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=not setup.experts,
            init_method_std=0.2,
            hidden_dropout=setup.dropout,
            attention_dropout=setup.dropout,
            params_dtype=setup.dtype,
            pipeline_dtype=setup.dtype,
            bf16=setup.dtype == torch.bfloat16,
            fp16=setup.dtype == torch.float16,
            tensor_model_parallel_size=setup.tp,
            pipeline_model_parallel_size=setup.pp,
            virtual_pipeline_model_parallel_size=setup.vp,
            expert_model_parallel_size=setup.ep,
            num_moe_experts=setup.experts,
            sequence_parallel=setup.sequence_parallel,
            batch_p2p_comm=not setup.vp,
            overlap_p2p_comm=bool(setup.vp),
            finalize_model_grads_func=finalize_model_grads,
            **setup.model_options,
        )

    def _model(self, index):
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.transformer import transformer_block

        setup, vp_stage = self.setup, index if self.setup.vp else None
        spec = get_gpt_layer_local_spec(setup.experts, normalization="RMSNorm")
        if setup.sequence_parallel:
            spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = Norm
            count = transformer_block.get_num_layers_to_build(self.config, vp_stage)
            spec = transformer_block.TransformerBlockSubmodules([spec] * count, Norm)
        stage = self.groups.get_pipeline_model_parallel_rank()
        model = GPTModel(
            self.config,
            spec,
            setup.vocab,
            SEQ_LEN,
            pre_process=(stage, index) == (0, 0),
            post_process=(stage, index) == (setup.pp - 1, (setup.vp or 1) - 1),
            share_embeddings_and_output_weights=setup.tied,
            position_embedding_type="rope",
            vp_stage=vp_stage,
        )
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not (setup.frozen and setup.frozen in name))
        return model.to(DEVICE)

    def _wrap(self, model):
        from megatron.core import distributed
        from megatron.core.transformer.module import Float16Module

        config = distributed.DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=self.setup.distributed,
            overlap_grad_reduce=self.setup.overlap,
            overlap_param_gather=self.setup.overlap,
            bucket_size=1000,
        )
        module = model if self.dtype == torch.float32 else Float16Module(self.config, model)
        return self._data_parallel(config, module)

    def _data_parallel(self, config, module, **options):
        from megatron.core.distributed import DistributedDataParallel

        return DistributedDataParallel(self.config, config, module, **options)

    def _optimizer(self):
        from megatron.core.optimizer import OptimizerConfig

        if self.setup.torch_optimizer:
            return torch.optim.AdamW(self.chunks[0].parameters(), 0.02)
        config = OptimizerConfig(
            lr=0.02,
            params_dtype=self.dtype,
            bf16=self.config.bf16,
            fp16=self.config.fp16,
            initial_loss_scale=256.0,
            use_distributed_optimizer=self.setup.distributed,
            overlap_param_gather=self.setup.overlap,
            **self.setup.optimizer_options,
        )
        optimizer = self._build_optimizer(config)
        self.config.grad_scale_func = optimizer.scale_loss
        if self.setup.overlap:
            no_sync = [chunk.no_sync for chunk in self.chunks]
            self.config.no_sync_func = no_sync if self.setup.vp else no_sync[0]
        return optimizer

    def _build_optimizer(self, config):
        from megatron.core.optimizer import get_megatron_optimizer

        return get_megatron_optimizer(config, self.chunks)

    def attach(self, config, **options):
        return scale_bema.attach(self.chunks, config, optimizer=self.optimizer, **options)

    def run(self, index, *, forward_only):
        from megatron.core.pipeline_parallel import get_forward_backward_func

        def loss(losses):
            return losses.mean() * self.loss_factor, {"loss": losses.mean().item()}

        def forward(batches, chunk):
            tokens = next(batches).to(DEVICE)
            return chunk(tokens[:, :-1], None, None, labels=tokens[:, 1:]), loss

        seed = torch.Generator().manual_seed(100 * index + self.groups.get_data_parallel_rank())
        batches = torch.randint(TOKENS, (self.setup.pp, ROWS, SEQ_LEN + 1), generator=seed)
        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(batches),
            seq_length=SEQ_LEN,
            micro_batch_size=ROWS,
            forward_only=forward_only,
        )
        return sum(result["loss"] for result in results)

    def backward(self, index):
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
            chunk.train()
        self.optimizer.zero_grad()
        self.run(index, forward_only=False)
        if self.setup.torch_optimizer:
            for parameter in self.chunks[0].parameters():
                parameter.grad = parameter.main_grad

    def step(self, index):
        self.backward(index)
        return self.optimizer.step()

    @torch.no_grad()
    def evaluate(self):
        for chunk in self.chunks:
            chunk.eval()
        return self.run(99, forward_only=True)

    def masters(self):
        return self._whole(self._master)

    def working(self):
        if self.setup.overlap:
            self.evaluate()  # weights arrive during a forward pass
        return self._whole(lambda parameter: parameter.detach().float())

    def local_elements(self):
        return sum(p.numel() for group in self.optimizer.param_groups for p in group["params"])

    def _master(self, parameter):
        if not self.setup.distributed:
            return getattr(parameter, "main_param", parameter).detach()
        values = self._own_slice(parameter)
        dist.all_reduce(values, group=self._replicas(parameter))
        return values

    def _own_slice(self, parameter):
        """The masters that this rank's distributed optimizer has, among zeros."""
        flat = torch.zeros(parameter.numel(), device=DEVICE)
        for part in self._distributed_parts():
            if parameter in getattr(part, "model_param_group_index_map", {}):
                span = part._get_model_param_range_map(parameter)["param"]
                own = parameter.detach().view(-1)[span.start : span.end]
                flat[span.start : span.end] = self._master_slice(part, parameter, own)
        return flat.view(parameter.shape)

    def _distributed_parts(self):
        return self.optimizer.chained_optimizers

    def _master_slice(self, part, parameter, own):
        return getattr(parameter, "main_param", own)

    def _replicas(self, parameter):
        if getattr(parameter, "allreduce", True):
            return self.groups.get_data_parallel_group()
        return self.groups.get_expert_data_parallel_group()

    def _whole(self, values_of):
        tensor_rank = self.groups.get_tensor_model_parallel_rank()
        mine = [
            (*self._identity(model, name), tensor_rank, _split_dim(p), values_of(p).cpu().numpy())
            for model in self.models
            for name, p in model.named_parameters()
            if p.requires_grad
        ]
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, mine)
        parts, dims = defaultdict(lambda: defaultdict(dict)), {}
        for key, expert, rank, dim, values in (entry for entries in everyone for entry in entries):
            values, dims[key] = torch.from_numpy(values), dim
            first = parts[key][expert].setdefault(0 if dim is None else rank, values)
            assert torch.equal(first, values), f"The replicas of {key} differ."
        whole = {}
        for key, experts in parts.items():
            joined = [_join(key, dims[key], experts[expert]) for expert in sorted(experts)]
            whole[key] = joined[0] if -1 in experts else torch.stack(joined)
        return whole

    def _identity(self, model, name):
        """The parameter's name in a Megatron checkpoint, and its expert's number or -1."""
        if name == "output_layer.weight" and self.setup.tied:
            return "embedding.word_embeddings.weight", -1
        if not (match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)):
            return name, -1
        number, rest, expert = model.decoder.layers[int(match[1])].layer_number - 1, match[2], -1
        if match := re.search(r"local_experts\.(\d+)", rest):
            first = (
                self.groups.get_expert_model_parallel_rank() * self.setup.experts // self.setup.ep
            )
            rest, expert = rest.replace(match[0], "experts"), first + int(match[1])
        rest = rest.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        rest = rest.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        return f"decoder.layers.{number}.{rest}", expert


def _split_dim(parameter):
    return parameter.partition_dim if getattr(parameter, "tensor_model_parallel", False) else None


def _join(key, dim, by_rank):
    parts = [by_rank[rank] for rank in sorted(by_rank)]
    if dim is None:
        return parts[0]
    if "linear_fc1" in key:  # each rank has its gate rows, then its up rows
        parts = [part.chunk(2)[half] for half in (0, 1) for part in parts]
    return torch.cat(parts, dim)
