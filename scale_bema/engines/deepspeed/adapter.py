"""The shards, step signal and swap of a DeepSpeed engine, and its part in engine checkpoints."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.activation_checkpointing.checkpointing import get_cuda_rng_tracker

from scale_bema.checkpoint import live_weights
from scale_bema.engines import deepspeed_loads
from scale_bema.engines.deepspeed import cpu, release
from scale_bema.engines.deepspeed.partitions import partitions_of
from scale_bema.engines.deepspeed.placement import Placement, check_even_splits, place
from scale_bema.engines.deepspeed.zero3 import Gathered
from scale_bema.errors import UnsupportedError, UsageError
from scale_bema.file_names import AVERAGE_STATE, LIVE_WEIGHTS
from scale_bema.sharding.adapter import Adapter, Listener, ReferenceAdapter
from scale_bema.sharding.shard import Shard

"""Where the average goes in each tag folder of an engine checkpoint."""
_TESTED = "scale_bema is tested with DeepSpeed 0.18 to 0.20"

# `eval_batch` fixes the shapes that stages exchange, and leaves its data behind if it raises.
_PIPELINE_ATTRIBUTES = (
    "data_iterator",
    "eval_return_logits",
    "first_output_send",
    "pipe_recv_buf",
    "meta_buffer",
    "grad_layer",
    "_grad_layer_buf",
    "pipe_partition_input_meta_cache",
    "pipe_partition_output_meta_cache",
    "pipe_partition_grad_meta_cache",
    "grad_partition_grad_layer_meta_cache",
)


def build_adapter(engine: Any, optimizer: Any = None) -> "DeepSpeedAdapter":
    """`optimizer` is not used, since the engine holds its own."""
    if not (0, 18) <= release() < (0, 21):
        raise UnsupportedError(
            f"{_TESTED}, and this is {deepspeed.__version__}. The hook reads names that are "
            f"private to DeepSpeed, so the average could be wrong. "
            f"Install 'deepspeed>=0.18,<0.21'."
        )
    try:
        return DeepSpeedAdapter(engine)
    except (AttributeError, ImportError) as error:
        raise UnsupportedError(
            f"DeepSpeed {deepspeed.__version__} lacks an internal name that scale_bema reads "
            f"({error}). {_TESTED}."
        ) from error


class DeepSpeedAdapter(Adapter):
    """Under ZeRO, each data-parallel rank averages its own slice. At stage 0, each has a copy."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._engine = engine
        self.modules = [getattr(engine.module, "_orig_mod", engine.module)]
        placements = {id(p.tensor): p for p in place(engine, self.modules[0])}
        if engine.autotp_size() > 1:
            check_even_splits(placements.values())
        # These shapes show later whether AutoTP has gathered a parameter.
        unpartitioned = (p for p in self.modules[0].parameters() if not hasattr(p, "ds_id"))
        self._shapes = {parameter: parameter.shape for parameter in unpartitioned}

        self.partitions = partitions_of(engine)
        self.refresh_is_collective = self.partitions.refresh_is_collective
        self.masters_hidden_by = self.partitions.masters_hidden_by

        def locate(parameter: torch.Tensor) -> Placement:
            if id(parameter) not in placements:
                raise UnsupportedError(
                    "The optimizer trains a tensor that is not a parameter of the engine's "
                    "module, so it has no name to be saved under. Register it in the module."
                )
            return placements[id(parameter)]

        self.shards = self.partitions.shards(locate)

    # Shards

    def masters(self) -> list[torch.Tensor]:
        return self.partitions.masters()

    def working(self) -> list[torch.Tensor]:
        if getattr(self._engine.optimizer, "offloaded_states", None):
            raise UsageError("The engine's states are offloaded: call `reload_states()` first.")
        return self.partitions.working()

    def unaveraged(self) -> list[tuple[Shard, torch.Tensor]]:
        trained = {id(p) for parameters in self.partitions.parameters() for p in parameters}
        others = (p for p in place(self._engine, self.modules[0]) if id(p.tensor) not in trained)
        return [pair for placement in others for pair in placement.local_shards()]

    # Step signal

    def connect(self, listener: Listener) -> None:
        engine = self._engine
        # Both `step` and a pipeline's `train_batch` end here, once for each accumulation boundary.
        self.intercept(engine, "_take_model_step", partial(self._take_step, listener))
        self.intercept(engine, "save_checkpoint", partial(self._save, listener))
        self.intercept(engine, "load_checkpoint", partial(self._load, listener))
        # Inside a swap these raise on entry, before they change a gradient or a step counter.
        calls = {"step": "step", "backward": "backward", "_backward_prologue": "backward"}
        if engine.pipeline_parallelism:
            calls["train_batch"] = "train_batch"
        for name, public_name in calls.items():
            guard = partial(_refuse_in_swap, listener, f"engine.{public_name}()")
            self.intercept(engine, name, guard)

    def _take_step(self, listener: Listener, step: Callable, *args: Any, **kwargs: Any) -> None:
        # Under `torch_autocast`, torch's scaler skips a step without DeepSpeed knowing. It then
        # lowers its scale, which is the only sign.
        zero_scaler = getattr(self._engine.optimizer, "torch_autocast_gradscaler", None)
        scaler = self._engine.torch_autocast_z0_gradscaler or zero_scaler
        scale = getattr(scaler, "_scale", None)  # `get_scale` would wait for the device
        before = None if scale is None else scale.clone()
        listener.before_step()
        step(*args, **kwargs)
        if self._engine.was_step_applied():
            listener.after_step(skipped=None if before is None else scale < before)

    def applied_steps(self) -> int:
        return self._engine.global_steps - self._engine.skipped_steps

    def seems_resumed(self) -> bool:
        return self._engine.loaded_checkpoint_mp_world_size is not None  # None for weights alone

    # Swap

    def prepare_write(self) -> None:
        self.partitions.prepare_write()

    def refresh_model(self) -> None:
        self.partitions.refresh_model()

    @contextmanager
    def preserve_engine_state(self) -> Iterator[None]:
        if self._engine.autotp_size() > 1 and any(p.shape != s for p, s in self._shapes.items()):
            raise UsageError(
                "AutoTP has gathered parameters, which a swap cannot reach. Enter "
                "`GatherReplacedLayerParams` inside `with bema.swapped()`, not around it."
            )
        with preserve_forward_state(self._engine), self.partitions.swapping():
            yield

    # The engine's checkpoints

    def _save(self, listener: Listener, save: Callable, *args: Any, **kwargs: Any) -> Any:
        given = _bind_arguments(deepspeed.DeepSpeedEngine.save_checkpoint, *args, **kwargs)
        tag = f"global_step{self._engine.global_steps}" if given["tag"] is None else given["tag"]
        if not given["save_dir"]:
            return save(*args, **kwargs)  # DeepSpeed refuses it
        folder = Path(given["save_dir"], str(tag))
        with listener.saving(folder / AVERAGE_STATE):
            if self._checkpoint_hides_masters():
                parameters = self.modules[0].named_parameters()
                frozen = {name for name, parameter in parameters if not parameter.requires_grad}
                without = frozen if given["exclude_frozen_parameters"] else set()
                live_weights.save(self, folder / LIVE_WEIGHTS, without)
            return save(*args, **kwargs)

    def _checkpoint_hides_masters(self) -> bool:
        """Whether `scale-bema export`, like zero_to_fp32.py, cannot read them from the checkpoint.

        They are then saved a second time, in our own format.
        """
        engine = self._engine
        splits_model = (
            engine.pipeline_parallelism or engine.has_moe_layers or engine.mp_world_size > 1
        )
        in_16_bits = engine.bfloat16_enabled() or engine.fp16_enabled()
        on_nvme = engine.zero_nvme_offload_optimizer()
        return bool(splits_model or on_nvme or (in_16_bits and not engine.zero_optimization()))

    def _load(self, listener: Listener, load: Callable, *args: Any, **kwargs: Any) -> Any:
        given = _bind_arguments(deepspeed.DeepSpeedEngine.load_checkpoint, *args, **kwargs)
        root, tag = Path(given["load_dir"]), given["tag"]
        universal = self._engine.load_universal_checkpoint()
        latest = root / ("latest_universal" if universal else "latest")
        if tag is None and latest.is_file():
            tag = latest.read_text().strip()
        if tag is None or not (root / str(tag)).is_dir():
            return load(*args, **kwargs)  # DeepSpeed reports that there is nothing to load
        state = self._state_in(root / str(tag))
        with listener.loading(None if given["load_module_only"] else state):
            return load(*args, **kwargs)

    def saved_state(self) -> Path | None:
        folder = deepspeed_loads.loaded_folder(self._engine)
        return folder and self._state_in(folder)

    def _state_in(self, tag_folder: Path) -> Path:
        state = tag_folder / AVERAGE_STATE
        if self._engine.load_universal_checkpoint() and not state.exists():
            # `ds_to_universal` leaves the state in the folder that it converted.
            return tag_folder.with_name(tag_folder.name.removesuffix("_universal")) / AVERAGE_STATE
        return state


class DeepSpeedReference(ReferenceAdapter):
    """An engine that averaged weights are copied into. It needs no optimizer."""

    module: Any

    def __init__(self, engine: Any) -> None:
        cpu.wait_for_every_gather()
        self._engine = engine
        self.module = getattr(engine.module, "_orig_mod", engine.module)

    def tensors(self) -> list[tuple[Shard, torch.Tensor]]:
        return [pair for each in place(self._engine, self.module) for pair in each.local_shards()]

    @contextmanager
    def writing(self) -> Iterator[None]:
        if not self._engine.zero_optimization_partition_weights():
            yield
            return
        gathered = Gathered(self._engine, self.module.parameters())
        gathered.release()
        yield
        gathered.regather()


@contextmanager
def preserve_forward_state(engine: Any) -> Iterator[None]:
    """Put back what the block's forward passes change in the engine.

    Attributes are listed by name, so that a setting which the user changes in the block stays.
    """
    timers = engine.timers.timers.values()
    saved = [
        _snapshot(engine, _PIPELINE_ATTRIBUTES),
        # ZeRO takes a forward pass for the start of the next micro-batch.
        _snapshot(engine.optimizer, ["micro_step_id"]),
        _snapshot(getattr(engine.optimizer, "_backward_hook_state", None)),
        _snapshot(get_cuda_rng_tracker(), ["states_"]),  # dropout under model parallelism
        _snapshot(getattr(engine, "random_ltd_scheduler", None), ["state"]),
        # A timer would count the pass as training, and one that an error left running cannot start.
        _snapshot(engine.tput_timer),
        _snapshot(engine.timers, ["timers"]),
        *map(_snapshot, timers),
    ]
    try:
        yield
    finally:
        for attributes, values in saved:
            attributes.update(values)


def _snapshot(owner: Any, names: Collection[str] | None = None) -> tuple[dict, dict]:
    """The object's `__dict__`, and a copy of all its entries or of those in `names`.

    Releases and kinds of engine differ in which objects and names they have.
    """
    attributes = {} if owner is None else vars(owner)
    return attributes, {
        name: copy.copy(value) if isinstance(value, dict | list) else value
        for name, value in attributes.items()
        if names is None or name in names
    }


def _refuse_in_swap(
    listener: Listener, name: str, call: Callable, *args: Any, **kwargs: Any
) -> Any:
    listener.refuse_in_swap(name)
    return call(*args, **kwargs)


def _bind_arguments(method: Callable, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call to an engine's method by name, with their defaults."""
    bound = inspect.signature(method).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return bound.arguments
