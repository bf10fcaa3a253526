"""A Hugging Face causal LM under a DeepSpeed engine, for the trainer."""

import logging
import warnings
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig
from deepspeed.utils import groups
from pydantic import ValidationError
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from scale_bema.batches import MicroBatch, RankBatch
from scale_bema.engines.deepspeed import cpu
from scale_bema.engines.deepspeed.adapter import build_adapter
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout
from scale_bema.train import lora
from scale_bema.train.backends.base import StepResult
from scale_bema.train.backends.deepspeed.engine_config import engine_config
from scale_bema.train.backends.deepspeed.settings import DeepSpeedSettings
from scale_bema.train.settings import DTYPE_NAMES, ResolvedSettings

_ENGINE_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_COUNTERS = ("cur_scale", "cur_iter", "cur_hysteresis", "last_overflow_iter")


def build_engine(
    settings: ResolvedSettings, ds: DeepSpeedSettings, source: str, model_config: Any
) -> Any:
    cpu.prepare()
    deepspeed.logger.setLevel(logging.WARNING)
    # DeepSpeed's older names for collectives would otherwise be reported on every call.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    deepspeed.init_distributed(verbose=False)
    hidden_size = getattr(model_config.get_text_config(), "hidden_size", None)
    config = engine_config(settings, ds, hidden_size, on_cpu=cpu.on_cpu())
    try:
        model = _load_model(settings, source, config)
        if settings.layout.tensor > 1:
            _split_layers(model, settings, config["tensor_parallel"])
        trained = [p for p in model.parameters() if p.requires_grad]
        matrices = [p for p in trained if len(getattr(p, "ds_shape", p.shape)) > 1]
        vectors = [p for p in trained if len(getattr(p, "ds_shape", p.shape)) <= 1]
        parameters = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
        parameters = parameters if vectors else parameters[:1]  # as under LoRA
        return deepspeed.initialize(model=model, model_parameters=parameters, config=config)[0]
    except ValidationError as error:
        raise InputError(f"DeepSpeed rejects {ds.deepspeed_config}: {error}") from error


def _load_model(settings: ResolvedSettings, source: str, config: dict[str, Any]) -> Any:
    # While this object lives, Transformers partitions each layer under ZeRO-3 as it builds it.
    partitioning = HfDeepSpeedConfig(config)
    torch.manual_seed(settings.seed)
    try:
        model = AutoModelForCausalLM.from_pretrained(
            source, dtype=DTYPE_NAMES[settings.precision], trust_remote_code=False
        )
    except OSError as error:
        raise InputError(f"Cannot load the weights of {source}: {error}") from error
    finally:
        unset_hf_deepspeed_config()
        del partitioning
    lora.add_adapters(model, settings)
    if settings.activation_checkpointing:
        model.gradient_checkpointing_enable()
    return model


def _split_layers(model: Any, settings: ResolvedSettings, autotp: dict[str, Any]) -> None:
    # The loss needs whole logits, and the releases that have this setting would split a tied head.
    if "vocab_parallel_lm_head" in TPTrainingConfig.model_fields:
        autotp["vocab_parallel_lm_head"] = False
    # Early 0.18 splits the layers here. Later releases leave it to `initialize`.
    deepspeed.tp_model_init(model, settings.layout.tensor, model.dtype)


class DeepSpeedBackend:
    def __init__(self, engine: Any, layout: Layout) -> None:
        self._engine, self._layout = engine, layout
        self.adapter = build_adapter(engine)
        self.data_rank = deepspeed.comm.get_rank(engine.data_parallel_group)
        # Under AutoTP every tensor rank computes the same loss.
        self._reports_loss = layout.tensor == 1 or groups.get_tensor_model_parallel_rank() == 0

    def train_step(self, batch: RankBatch, loss_tokens: float, lr: float) -> StepResult:
        engine = self._engine
        engine.train()
        if engine.lr_scheduler is None:  # a scheduler in the JSON takes the place of the trainer's
            for group in engine.optimizer.param_groups:
                group["lr"] = lr
        lr = engine.get_lr()[0]
        losses = []
        for micro in self._micro_batches(batch):
            loss = self._loss_sum(micro)
            # DeepSpeed averages gradients over data ranks, where a sum is wanted.
            engine.backward(loss * (self._layout.data / loss_tokens), scale_wrt_gas=False)
            engine.step()
            losses.append(loss.detach())
        norm = engine.get_global_grad_norm()
        norm = None if norm is None else float(norm)
        return StepResult(self._local_loss_sum(losses), norm, lr, engine.was_step_applied())

    @torch.no_grad()
    def evaluate(self, batch: RankBatch) -> float:
        self._engine.eval()
        return self._local_loss_sum([*map(self._loss_sum, self._micro_batches(batch))])

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed + self.data_rank)

    def optimizer_states(self) -> list[dict[str, Any]]:
        stepper = self.adapter.partitions.stepper
        return [stepper(index).state[master] for index, master in enumerate(self.adapter.masters())]

    def counters(self) -> dict[str, Any]:
        scheduler, scaler = self._engine.lr_scheduler, self._loss_scaler()
        return {
            "engine": {name: getattr(self._engine, name) for name in _ENGINE_COUNTERS},
            "scaler": {n: getattr(scaler, n) for n in _SCALER_COUNTERS if hasattr(scaler, n)},
            "scheduler": scheduler and scheduler.state_dict(),
            "lr": self._engine.get_lr()[0],
        }

    def load_counters(self, counters: dict[str, Any]) -> None:
        vars(self._engine).update(counters["engine"])
        for index, state in enumerate(self.optimizer_states()):
            stepper = self.adapter.partitions.stepper(index)
            if "step" in state and type(stepper).__module__.startswith("deepspeed."):
                state["step"] = int(state["step"])  # its compiled optimizers take no tensor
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

    def _micro_batches(self, batch: RankBatch) -> list[MicroBatch]:
        return batch.micro_batches(self._engine.train_micro_batch_size_per_gpu(), self._layout)

    def _loss_sum(self, micro: MicroBatch) -> torch.Tensor:
        micro = micro.to(self._engine.device)
        # Padding is on the right, where a causal model never looks, so it needs no mask.
        logits = self._engine(input_ids=micro.tokens, use_cache=False).logits
        losses = F.cross_entropy(
            logits.float().flatten(0, 1), micro.targets.flatten(), reduction="none"
        )
        return micro.score(-losses.view_as(micro.targets)).loss_sum

    def _local_loss_sum(self, losses: list[torch.Tensor]) -> float:
        return sum(torch.stack(losses).tolist()) if self._reports_loss else 0.0
