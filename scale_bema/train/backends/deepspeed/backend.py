"""A Hugging Face causal LM under a DeepSpeed engine, for the trainer."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig
from deepspeed.utils import groups
from pydantic import ValidationError
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from scale_bema.batches import MicroBatch, PackedBatch
from scale_bema.engines.deepspeed import adapter, cpu
from scale_bema.engines.deepspeed.adapter import build_adapter
from scale_bema.errors import InputError
from scale_bema.parallel import ranks
from scale_bema.train import lora, malloc
from scale_bema.train.backends.base import StepResult
from scale_bema.train.backends.batching import Batching, MicroBatches
from scale_bema.train.backends.deepspeed import probes, workarounds
from scale_bema.train.backends.deepspeed.engine_config import build_optimizer_op, engine_config
from scale_bema.train.backends.deepspeed.forward import Forward, causal_lm
from scale_bema.train.backends.deepspeed.router import RouterLoss, router_loss_for, routing
from scale_bema.train.backends.deepspeed.settings import DeepSpeedSettings
from scale_bema.train.settings import DTYPE_NAMES, ResolvedSettings

_ENGINE_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_COUNTERS = ("cur_scale", "cur_iter", "cur_hysteresis", "last_overflow_iter")


class DeepSpeedBackend:
    """A `TrainBackend`. Each data rank runs its own micro-batches through the whole model."""

    def __init__(
        self,
        settings: ResolvedSettings,
        ds: DeepSpeedSettings,
        source: str,
        model_config: Any,
        longest: int,
    ) -> None:
        self.notes: list[str] = []
        engine = _build_engine(settings, ds, source, model_config, self.notes)
        self._engine, self._layout = engine, settings.layout
        self.adapter = build_adapter(engine)
        self.data_rank = deepspeed.comm.get_rank(engine.data_parallel_group)
        # Under AutoTP every tensor rank computes the same loss.
        tensor_rank = groups.get_tensor_model_parallel_rank() if self._layout.tensor > 1 else 0
        self._reports_loss = tensor_rank == 0
        self._router_coef = ds.router_aux_loss_coef or 0.0
        # A few tiny forward passes find out whether this model can be packed and scored in chunks.
        engine.eval()
        with self._outside_training():
            plain = Forward(engine)
            self._router = router_loss_for(plain, ds.router_aux_loss_coef, self.notes)
            self._forward = probes.with_chunked_logits(plain, self.notes)
            obstacle = probes.packing_obstacle(plain, longest) if settings.packing else None
        self.batching = Batching.of(settings, self.data_rank, obstacle)
        self.notes += self.batching.notes(longest)

    def train_step(self, batch: MicroBatches, loss_tokens: float, lr: float) -> StepResult:
        engine, router = self._engine, self._router
        engine.train()
        if engine.lr_scheduler is None:  # a scheduler in the JSON takes the place of the trainer's
            for group in engine.optimizer.param_groups:
                group["lr"] = lr
        lr = engine.get_lr()[0]
        choices = self._expert_choices(router, batch) if router and len(batch) > 1 else None
        loss_sums, router_losses = [], []
        for micro in batch:
            # The engine cannot count to the step's end: packed steps vary in their micro-batches.
            engine.set_gradient_accumulation_boundary(micro is batch[-1])
            log_probs, router_logits = self._forward(micro, router_logits=router is not None)
            loss_sum = _loss_sum(micro, log_probs)
            loss = loss_sum / loss_tokens
            if router:
                probabilities = routing(micro, router_logits)
                if choices is None:
                    choices = router.all_choices([probabilities], self._layout.tensor)
                router_loss = router.part(probabilities, choices)
                loss = loss + self._router_coef * router_loss
                router_losses.append(router_loss.detach())
            # DeepSpeed averages gradients over the data ranks. Scaling makes that a sum.
            engine.backward(loss * self._layout.data, scale_wrt_gas=False)
            if micro is batch[-1] and engine.global_steps == 0:
                malloc.empty_cache()  # the optimizer is about to allocate its state
            engine.step()  # runs the optimizer, and the hook, only after the last micro-batch
            loss_sums.append(loss_sum.detach())
            # Free the graph now, or its nodes fragment the memory freed by the activations.
            del log_probs, router_logits, loss_sum, loss
        norm = engine.get_global_grad_norm()
        return StepResult(
            self._local_sum(loss_sums),
            None if norm is None else float(norm),
            lr,
            engine.was_step_applied(),
            self._local_sum(router_losses) if router else None,
        )

    @torch.no_grad()
    def evaluate(self, batch: MicroBatches) -> float:
        self._engine.eval()
        return self._local_sum([_loss_sum(micro, self._forward(micro)[0]) for micro in batch])

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed + self.data_rank)

    def optimizer_states(self) -> list[dict[str, Any]]:
        stepper = self.adapter.partitions.inner_optimizer
        return [stepper(index).state[master] for index, master in enumerate(self.adapter.masters())]

    def counters(self) -> dict[str, Any]:
        scheduler, scaler = self._engine.lr_scheduler, self._loss_scaler()
        return {
            "engine": {name: getattr(self._engine, name) for name in _ENGINE_COUNTERS},
            "scaler": {n: getattr(scaler, n) for n in _SCALER_COUNTERS if hasattr(scaler, n)},
            "scheduler": scheduler and scheduler.state_dict(),
            "lr": self._engine.get_lr()[0],
            "zero_stage": int(self._engine.zero_optimization_stage()),
        }

    def load_counters(self, counters: dict[str, Any]) -> None:
        vars(self._engine).update(counters["engine"])
        for index, state in enumerate(self.optimizer_states()):
            stepper = self.adapter.partitions.inner_optimizer(index)
            if "step" in state and type(stepper).__module__.startswith("deepspeed."):
                state["step"] = int(state["step"])  # DeepSpeed's compiled optimizers need an int
        if (scaler := self._loss_scaler()) is not None:
            vars(scaler).update(counters["scaler"])
        if self._engine.lr_scheduler is not None and counters["scheduler"]:
            self._engine.lr_scheduler.load_state_dict(counters["scheduler"])
            for group in self._engine.optimizer.param_groups:
                group["lr"] = counters["lr"]

    def _loss_scaler(self) -> Any:
        optimizer = self._engine.optimizer
        if not self._engine.fp16_enabled():
            return None
        # Without ZeRO, the optimizer of older releases is its own scaler.
        scaler = getattr(optimizer, "loss_scaler", None)
        return scaler or getattr(optimizer, "loss_scale_config", optimizer)

    @contextmanager
    def _outside_training(self) -> Iterator[None]:
        """Run forward passes that leave the engine's state and the RNG state unchanged."""
        devices = [self._engine.device] if self._engine.device.type == "cuda" else []
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices),
            adapter.preserve_forward_state(self._engine),
        ):
            yield

    def _expert_choices(self, router: RouterLoss, batch: MicroBatches) -> torch.Tensor:
        """How often each expert is chosen in the whole step.

        The first micro-batch's gradient already needs that, so it costs one more forward pass.
        """
        with self._outside_training():
            routings = (routing(m, self._forward(m, router_logits=True)[1]) for m in batch)
            return router.all_choices(routings, self._layout.tensor)

    def _local_sum(self, parts: list[torch.Tensor]) -> float:
        return sum(torch.stack(parts).tolist()) if self._reports_loss else 0.0


def _loss_sum(micro: MicroBatch | PackedBatch, log_probs: torch.Tensor) -> torch.Tensor:
    micro = micro.to(log_probs.device)
    if isinstance(micro, PackedBatch):
        return micro.loss_sum(log_probs)
    return micro.score(log_probs).loss_sum


def _build_engine(
    settings: ResolvedSettings,
    ds: DeepSpeedSettings,
    source: str,
    model_config: Any,
    notes: list[str],
) -> Any:
    """Load the pretrained model `source`, and wrap it with its optimizer in an engine."""
    cpu.prepare()
    deepspeed.logger.setLevel(logging.WARNING)
    # DeepSpeed's older names for collectives would otherwise be reported on every call.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    deepspeed.init_distributed(verbose=False)
    hidden_size = getattr(model_config.get_text_config(), "hidden_size", None)
    config = engine_config(settings, ds, hidden_size, on_cpu=cpu.on_cpu())
    if cpu.on_cpu() and not ds.json:
        # ZeRO-3's step copies this many gradient elements at once. The default wastes memory.
        config["zero_optimization"]["sub_group_size"] = 2**22
    build_optimizer_op(config, notes, offloaded=ds.masters_on_host())
    try:
        model = _load_model(settings, ds, source, config)
        if settings.layout.tensor > 1:
            # The loss needs whole logits, and releases with this setting would split a tied head.
            if "vocab_parallel_lm_head" in TPTrainingConfig.model_fields:
                config["tensor_parallel"]["vocab_parallel_lm_head"] = False
            # Early 0.18 splits the layers here. Later releases leave it to `initialize`.
            deepspeed.tp_model_init(model, settings.layout.tensor, model.dtype)
        # Only matrices decay. Under ZeRO-3, a parameter's whole shape is its `ds_shape`.
        trained = [p for p in model.parameters() if p.requires_grad]
        matrices = [p for p in trained if len(getattr(p, "ds_shape", p.shape)) > 1]
        vectors = [p for p in trained if len(getattr(p, "ds_shape", p.shape)) <= 1]
        parameters: list[dict[str, Any]] = [{"params": matrices}]
        if vectors:  # LoRA has none
            parameters.append({"params": vectors, "weight_decay": 0.0})
        engine = deepspeed.initialize(model=model, model_parameters=parameters, config=config)[0]
    except ValidationError as error:
        raise InputError(f"DeepSpeed rejects {ds.deepspeed_config}: {error}") from error
    workarounds.apply(engine)
    if ds.use_kernels:
        # Transformers fetches kernels for each device and mode, so enter both modes now.
        with ranks.raise_on_all_ranks(InputError, "Fetching the Hub's kernels for --use_kernels"):
            causal_lm(model).set_use_kernels(True)
            causal_lm(model).train()
            causal_lm(model).eval()
    return engine


def _load_model(
    settings: ResolvedSettings, ds: DeepSpeedSettings, source: str, config: dict[str, Any]
) -> Any:
    # While this object lives, Transformers partitions each layer under ZeRO-3 as it builds it.
    partitioning = HfDeepSpeedConfig(config)
    torch.manual_seed(settings.seed)
    attention = ds.attn_implementation
    options = {"attn_implementation": attention} if attention else {}
    try:
        model = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=DTYPE_NAMES[settings.precision],
            trust_remote_code=False,
            use_kernels=False,
            **options,
        )
    except OSError as error:
        raise InputError(f"Cannot load the weights of {source}: {error}") from error
    except (ValueError, ImportError) as error:
        if not attention and "kernel" not in str(error):  # a model's config may name a kernel
            raise
        chosen = f" with attn_implementation {attention!r:.80}" if attention else ""
        hint = "" if ds.use_kernels else " --use_kernels allows kernels from the Hub."
        raise InputError(f"Cannot load the model{chosen}: {error!s:.600}{hint}") from error
    finally:
        unset_hf_deepspeed_config()
        del partitioning
    lora.add_adapters(model, settings)
    if settings.activation_checkpointing:
        # Transformers 5 has renamed the method, and warns of the older name.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return model
