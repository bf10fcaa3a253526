"""The trainer's model and optimizer under Megatron-Core."""

import warnings
from typing import Any

import torch

with warnings.catch_warnings():
    # On import, Megatron warns on every rank about each optional GPU package that is missing.
    warnings.simplefilter("ignore")
    from megatron.core import parallel_state
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    from scale_bema.engines.megatron.adapter import MegatronAdapter
    from scale_bema.train.backends.megatron.forward import Pipeline
    from scale_bema.train.backends.megatron.model import (
        build_chunks,
        load_pretrained,
        pretrained_generation_config,
    )

from scale_bema.engines.megatron import cpu
from scale_bema.engines.megatron.hf_config import HuggingFaceModel
from scale_bema.errors import InputError
from scale_bema.parallel import ranks
from scale_bema.sharding import live
from scale_bema.sharding.shard import with_tensors
from scale_bema.train.backends.base import StepResult
from scale_bema.train.backends.batching import Batching, MicroBatches
from scale_bema.train.backends.megatron.settings import MegatronSettings
from scale_bema.train.settings import ResolvedSettings

# Megatron's default of 2³² spends the first dozen or more steps on overflows.
INITIAL_LOSS_SCALE = 2.0**16

# Every rank would print these, and they are about Megatron's own code, which a user cannot change.
_IGNORED_WARNINGS = (
    "full scope is deprecated",
    "If you are using transformer_engine as the transformer implementation",
    "The .grad attribute of a Tensor that is not a leaf",
    "`torch.distributed.(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated",
)


class MegatronBackend:
    """A `TrainBackend`. Each rank holds its tensor slice of its pipeline stage's layers."""

    def __init__(
        self,
        settings: ResolvedSettings,
        megatron: MegatronSettings,
        source: str,
        model_config: Any,
        longest: int,
    ) -> None:
        warnings.filterwarnings("ignore", "|".join(_IGNORED_WARNINGS))
        cpu.patch_if_no_gpu()
        _initialize_model_parallel(settings, megatron)
        self._layout, self.data_rank = settings.layout, parallel_state.get_data_parallel_rank()
        self._weight_decay, self._applied_steps = settings.weight_decay, 0
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.reseed(settings.seed)

        chunks = build_chunks(settings, megatron, model_config, device)
        self._chunks = _wrap_in_ddp(chunks, megatron)
        self._optimizer = _build_adam(self._chunks, settings, megatron)
        _set_schedule_callbacks(self._chunks, self._optimizer, megatron)
        self._pipeline = Pipeline(self._chunks, self._layout, model_config.vocab_size, device)

        obstacle = None
        if self._chunks[0].config.transformer_impl != "local" and settings.precision == "fp32":
            obstacle = "Transformer Engine's kernels for packed rows need bf16 or fp16"
        # The interleaved schedule takes one micro-batch for each stage at a time.
        count_multiple = self._layout.pipeline if len(chunks) > 1 else 1
        self.batching = Batching.of(settings, self.data_rank, obstacle, count_multiple)
        self.notes = self.batching.notes(longest)

        # The weights are read into the masters through the adapter, which has their Hugging Face
        # names and places. `rewriting` then copies them to the working weights.
        hf_model = HuggingFaceModel(model_config)
        self.adapter = MegatronAdapter(self._chunks, self._optimizer, hf_model)
        action = f"Loading {source}"
        with live.rewriting(self.adapter), ranks.raise_on_all_ranks(InputError, action):
            hf_model.generation_config = pretrained_generation_config(source)
            targets = with_tensors(self.adapter.shards, self.adapter.masters())
            load_pretrained(targets, source, tied=model_config.tie_word_embeddings)

    def train_step(self, batch: MicroBatches, loss_tokens: float, lr: float) -> StepResult:
        for chunk in self._chunks:
            chunk.zero_grad_buffer()
            chunk.train()
        self._optimizer.zero_grad()
        loss_sum = self._pipeline.run(batch, loss_tokens)
        for group in self._optimizer.param_groups:
            group.update(lr=lr, weight_decay=self._weight_decay * group["wd_mult"])
        applied, grad_norm, _ = self._optimizer.step()
        self._applied_steps += applied
        return StepResult(loss_sum, None if grad_norm is None else float(grad_norm), lr, applied)

    @torch.no_grad()
    def evaluate(self, batch: MicroBatches) -> float:
        for chunk in self._chunks:
            chunk.eval()
        return self._pipeline.run(batch, None)

    def reseed(self, seed: int) -> None:
        # Tensor ranks share a seed, from which Megatron derives a further stream for each.
        stream = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        stream = stream * self._layout.pipeline + parallel_state.get_pipeline_model_parallel_rank()
        seed = (seed + 1_000_003 * stream) % 2**62
        torch.manual_seed(seed)
        model_parallel_cuda_manual_seed(seed)

    def optimizer_states(self) -> list[dict[str, Any]]:
        return [master.optimizer.state[master.stepped] for master in self.adapter.trained]

    def counters(self) -> dict[str, Any]:
        counters: dict[str, Any] = {"applied_steps": self._applied_steps}
        for scaler in self._scalers()[:1]:
            state = scaler.state_dict()
            counters["loss_scaler"] = state | {"scale": state["scale"].item()}
        return counters

    def load_counters(self, counters: dict[str, Any]) -> None:
        self._applied_steps = counters["applied_steps"]
        # torch's Adam keeps `step` for each tensor, and fused Adam for each parameter group. The
        # checkpoint may come from either.
        for master, moments in zip(self.adapter.trained, self.optimizer_states(), strict=True):
            moments.pop("step", None)
            if isinstance(master.optimizer, torch.optim.AdamW):
                if moments:
                    moments["step"] = torch.tensor(float(self._applied_steps))
            else:
                for group in master.optimizer.param_groups:
                    group["step"] = self._applied_steps
        if state := counters.get("loss_scaler"):
            for scaler in self._scalers():
                scaler.load_state_dict(state | {"scale": torch.tensor([state["scale"]])})

    def _scalers(self) -> list[Any]:
        parts = getattr(self._optimizer, "chained_optimizers", [self._optimizer])
        return [part.grad_scaler for part in parts if getattr(part, "grad_scaler", None)]


def _initialize_model_parallel(settings: ResolvedSettings, megatron: MegatronSettings) -> None:
    parallel_state.destroy_model_parallel()  # the groups of an earlier run in this process
    layout, chunks = settings.layout, megatron.chunks_per_rank
    # New groups inherit the default group's bound device. NCCL would then allocate for all of them
    # at once, and serialise the sends and receives that the interleaved schedule must overlap.
    world: Any = torch.distributed.group.WORLD
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tensor,
            pipeline_model_parallel_size=layout.pipeline,
            virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
            context_parallel_size=layout.context,
            distributed_timeout_minutes=settings.distributed_timeout_minutes,
            create_gloo_process_groups=False,  # only Megatron's own checkpoints use them
        )
    finally:
        world.bound_device_id = bound


def _wrap_in_ddp(chunks: list[Any], megatron: MegatronSettings) -> list[Any]:
    config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=megatron.use_distributed_optimizer,
        overlap_grad_reduce=megatron.overlap_grad_reduce,
        overlap_param_gather=megatron.overlap_param_gather,
    )
    # Later chunks finish their backward pass early, and gain nothing from small buckets.
    return [
        DistributedDataParallel(chunk.config, config, chunk, disable_bucketing=index > 0)
        for index, chunk in enumerate(chunks)
    ]


def _build_adam(chunks: list[Any], settings: ResolvedSettings, megatron: MegatronSettings) -> Any:
    config = OptimizerConfig(
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.adam_beta1,
        adam_beta2=settings.adam_beta2,
        adam_eps=settings.adam_eps,
        clip_grad=settings.clip_grad,
        params_dtype=chunks[0].config.params_dtype,
        bf16=settings.precision == "bf16",
        fp16=settings.precision == "fp16",
        initial_loss_scale=INITIAL_LOSS_SCALE,
        use_distributed_optimizer=megatron.use_distributed_optimizer,
        overlap_param_gather=megatron.overlap_param_gather,
    )
    return get_megatron_optimizer(config, chunks, use_gloo_process_groups=False)


def _set_schedule_callbacks(chunks: list[Any], optimizer: Any, megatron: MegatronSettings) -> None:
    def finalize(model: list[Any], tokens: Any, **options: Any) -> None:
        finalize_model_grads(model, None, **options)  # the loss is already divided by the tokens

    config = chunks[0].config
    config.grad_scale_func = optimizer.scale_loss
    config.finalize_model_grads_func = finalize
    if megatron.overlap_grad_reduce:
        no_sync = [chunk.no_sync for chunk in chunks]
        config.no_sync_func = no_sync if len(chunks) > 1 else no_sync[0]
