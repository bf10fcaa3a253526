"""The trainer's DeepSpeed settings. Reading them imports neither DeepSpeed nor torch."""

import re
from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.base import BackendSettings, TrainBackend
from scale_bema.train.backends.deepspeed import user_json
from scale_bema.train.settings import ResolvedSettings, Settings


@dataclass(kw_only=True)
class DeepSpeedSettings(BackendSettings):
    """Settings of `--engine deepspeed`."""

    deepspeed_config: str | None = None
    """A DeepSpeed JSON file. Its "auto" values come from the other settings."""
    zero_stage: Literal[0, 1, 2, 3] | None = None
    """The ZeRO stage, if `deepspeed_config` does not give one. By default 3, or 2 on one GPU
    without that file, and on a resume as before."""
    attn_implementation: str | None = None
    """Transformers' attention kernel, such as `sdpa`, `eager` or `flash_attention_2`. By default
    Transformers' own choice: `sdpa` where the model has it."""
    use_kernels: bool = False
    """Let Transformers download compiled kernels from the Hugging Face Hub, and run them."""
    router_aux_loss_coef: float | None = None
    """The weight of a mixture of experts' load-balancing loss. By default the model's own,
    if its config has `output_router_logits`, and else 0."""

    @cached_property
    def json(self) -> dict[str, Any]:
        path = self.deepspeed_config
        return {} if path is None else user_json.read(Path(path))

    @property
    def stage(self) -> int:
        given = 3 if self.zero_stage is None else self.zero_stage
        return user_json.stated_settings(self.json).get("zero_stage", given)

    def __str__(self) -> str:
        return f"DeepSpeed ZeRO-{self.stage}"

    def complete(self, settings: Settings, given: Set[str], notes: list[str]) -> Settings:
        if not 0 <= (coef := self.router_aux_loss_coef or 0) <= 1e30:
            raise InputError(f"router_aux_loss_coef must be from 0 to 1e30, not {coef}.")
        if self.attn_implementation is not None and not self.attn_implementation.strip():
            raise InputError("attn_implementation is empty. Name a kernel, such as sdpa.")
        stated, file = user_json.stated_settings(self.json), self.deepspeed_config
        for name, value in stated.items():
            asked = getattr(self if name == "zero_stage" else settings, name)
            if name in given and asked != value:
                raise InputError(
                    f"{name} is {asked}, but {file} makes it {value}. "
                    f'Leave the setting out, or write "auto" in the file.'
                )
        if stated:
            notes.append(f"From {file}: {', '.join(f'{k}={v}' for k, v in stated.items())}.")
        if self.json.get("scheduler"):
            notes.append(f"The learning rate follows the scheduler in {file}.")
        stated.pop("zero_stage", None)
        return replace(settings, **stated)

    def refuse_unused(self, settings: Settings, given: Set[str]) -> None:
        file, optimizer = self.deepspeed_config, user_json.optimizer_type(self.json)
        if optimizer == "AdamW" and user_json.lookup(self.json, user_json.ADAM_W_MODE) is False:
            raise InputError(f'adam_w_mode in {file} is false, which needs the type "Adam".')
        for name, reason in user_json.unused_settings(self.json, settings).items():
            if name in given:
                raise InputError(f"{name} is set, but would have no effect: in {file}, {reason}.")

    def with_defaults(self, counters: dict[str, Any] | None, *, one_gpu: bool) -> Self:
        if self.zero_stage is not None or self.deepspeed_config:
            return self
        if counters is not None:  # the first release did not record it, and had only this default
            return replace(self, zero_stage=counters.get("zero_stage", 3))
        # One rank has nothing to partition, and ZeRO-3's gathers around each layer only cost time.
        return replace(self, zero_stage=2 if one_gpu else 3)

    def for_model(self, model_config: Any, saved: dict[str, Any] | None, notes: list[str]) -> Self:
        if self.router_aux_loss_coef is not None or not (coef := _router_coef(model_config)):
            return self
        if saved is not None and "router_aux_loss_coef" not in saved:
            notes.append("The run goes on without its router's load-balancing loss, as before.")
            return replace(self, router_aux_loss_coef=0.0)
        notes.append(f"From the model's config: router_aux_loss_coef={coef}.")
        return replace(self, router_aux_loss_coef=coef)

    def may_fetch(self, repo: str) -> bool:
        return self.use_kernels or repo == re.split("[@:]", self.attn_implementation or "")[0]

    def model_ranks(self) -> int:
        return user_json.lookup(self.json, "tensor_parallel.autotp_size") or 1

    def layout(self, world_size: int, model_config: Any) -> Layout:
        return Layout(world_size, tensor=self.model_ranks())

    def local_elements(self, layout: Layout, model: Any) -> int:
        from torch.nn import Linear

        # AutoTP splits the linear layers, except an output layer that is tied to the embedding.
        split = {id(layer.weight) for layer in model.modules() if isinstance(layer, Linear)}
        split.discard(id(model.get_input_embeddings().weight))
        trained = [p for p in model.parameters() if p.requires_grad]
        sizes = [-(-p.numel() // (layout.tensor if id(p) in split else 1)) for p in trained]
        if self.stage == 3:  # pads each parameter, where stages 1 and 2 pad a flat group
            return sum(-(-size // layout.data) for size in sizes)
        return -(-sum(sizes) // (layout.data if self.stage else 1))

    def uses_batch_field(self, field: Any, layout: Layout) -> bool:
        return field.group in ("data", "tensor")  # each rank scores whole micro-batches

    def batch_layout(self, layout: Layout) -> Layout:
        return Layout(layout.data)  # AutoTP gives every tensor rank the whole vocabulary

    def build(
        self, settings: ResolvedSettings, source: str, model_config: Any, longest: int
    ) -> TrainBackend:
        from scale_bema.train.backends.deepspeed.backend import DeepSpeedBackend

        return DeepSpeedBackend(settings, self, source, model_config, longest)

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | {"zero_stage": self.stage}

    def optimization(self) -> dict[str, Any]:
        return user_json.optimization(self.json) | self.identity()

    def identity(self) -> dict[str, Any]:
        coef = self.router_aux_loss_coef
        return {"router_aux_loss_coef": float(coef)} if coef else {}

    def config_file(self) -> str | None:
        return self.deepspeed_config

    def accumulation_steps(self) -> int | None:
        return user_json.lookup(self.json, "gradient_accumulation_steps")

    def masters_on_host(self) -> bool:
        return user_json.lookup(self.json, "zero_optimization.offload_optimizer.device") == "cpu"


def _router_coef(model_config: Any) -> float | None:
    """The weight with which Transformers would add the routers' loss to the model's."""
    if not hasattr(model_config, "get_text_config"):
        return None
    if not getattr(config := model_config.get_text_config(), "output_router_logits", False):
        return None
    values = config.to_dict()
    names = ("router_aux_loss_coef", "aux_loss_coef", "ffn_config.moe_loss_weight")  # JetMoE, DBRX
    return next((coef for name in names if (coef := user_json.lookup(values, name))), None)
