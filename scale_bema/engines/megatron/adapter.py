"""The shards, step signal and swap of Megatron-Core model chunks and their optimizer."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from scale_bema.averaging.placement import HostCopy
from scale_bema.engines.megatron import fp8_weights, fsdp, hf_guard, optimizers, swap
from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.engines.megatron.fp8_weights import FP8Weights
from scale_bema.engines.megatron.hf_config import HuggingFaceModel, nearest_config
from scale_bema.engines.megatron.hf_names import HuggingFaceNames
from scale_bema.engines.megatron.optimizers import Master, Masters
from scale_bema.engines.megatron.placement import Placement, place, unwrapped
from scale_bema.engines.optimizer_steps import StepWatcher, refuse_graph_capture
from scale_bema.errors import RESTART, InputError, NonFiniteError, UnsupportedError, UsageError
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter, Listener
from scale_bema.sharding.shard import LazyShard, Shard, slice_shards, with_tensors

# These raise inside a swap. Megatron collects views of the weights and writes them later, so
# restoring the live weights just for the length of the call would not be enough.
_MODEL_CHECKPOINTING = ("sharded_state_dict", "state_dict_for_save_checkpoint", "load_state_dict")
_OPTIMIZER_CHECKPOINTING = (
    "sharded_state_dict",
    "state_dict",
    "save_parameter_state",
    "load_state_dict",
    "load_parameter_state",
    "reload_model_params",
)


def build_adapter(
    model: Any,
    optimizer: Any,
    *,
    hf_config: Any = None,
    hf_overrides: Mapping[str, Any] | None = None,
) -> "MegatronAdapter":
    """`model` is this rank's model chunk, or a list of them under a virtual pipeline.

    Args:
        hf_config: States and exports use this Hugging Face config's names and shapes. With "auto",
            only exports do, and the config is derived from the model if there is one that fits.
        hf_overrides: Settings of the derived config that the model cannot tell, such as
            `vocab_size` without the padding, and `eos_token_id`.
    """
    chunks = list(model) if isinstance(model, list | tuple) else [model]
    if not callable(getattr(optimizer, "step", None)):
        raise InputError(f"`optimizer=` takes an optimizer, not a {type(optimizer).__name__}.")
    if hf_config in (None, "auto"):
        adapter = MegatronAdapter(chunks, optimizer)
        if hf_config == "auto":
            adapter.derive_hf_export(hf_overrides or {})
        return adapter
    if not hasattr(hf_config, "model_type"):
        raise InputError(f'`hf_config` is a Transformers config or "auto", not {hf_config!r:.80}.')
    hf_guard.check_settings(unwrapped(chunks[0]).config)
    return MegatronAdapter(chunks, optimizer, HuggingFaceModel(hf_config))


class MegatronAdapter(Adapter):
    """A rank averages the masters that its optimizer has, for its part of the model.

    Each data-parallel rank has one slice under the distributed optimizer, and otherwise a copy.
    """

    def __init__(
        self, chunks: Sequence[nn.Module], optimizer: Any, export_as: HuggingFaceModel | None = None
    ) -> None:
        super().__init__()
        self.modules, self._optimizer, self._export_as = chunks, optimizer, export_as
        # A given `hf_config` renames the shards everywhere, and "auto" only in exports.
        self._rename: Callable[[list[Shard]], list[Shard]] = list
        self._rename_exports: Callable[[list[LazyShard]], list[LazyShard]] = list
        self._gathering = swap.gathering_chunks([c for c in chunks if not fsdp.is_wrapped(c)])
        self._stepping = self._offloaded_in_swap = False
        self._pending_norms: deque[HostCopy] = deque()

        # Pipeline stages hold different layers, so a refusal may come up on one of them only.
        with ranks.raise_on_all_ranks(UnsupportedError, "Mapping the Megatron model"):
            masters = self._find_masters()
            self.trained, self.masters_hidden_by = masters.local, masters.hidden_by
            self._other_gathers = masters.gathers
            self._masters_are_split = bool(self._gathering or masters.gathers)
            # Cached, since thousands of `values()` calls would slow an update by up to a tenth.
            fixed = [master.fixed for master in self.trained if master.fixed is not None]
            self._fixed_masters = fixed if len(fixed) == len(self.trained) else None
            self._fp8 = None
            if fp8_weights.is_used_in(chunks):
                self._fp8 = FP8Weights(chunks, optimizer, masters)
            if export_as is not None:
                hf_guard.check_same_function(export_as.config, unwrapped(chunks[0]))
                self._rename = HuggingFaceNames(Architecture.of(export_as.config))
            placements = {id(placement.tensor): placement for placement in place(chunks)}
            self.shards = [self._shards_of(master, placements) for master in self.trained]
            others = self.unaveraged()

        # A stage whose parameters are all frozen has nothing to gather, but joins the barrier.
        self.refresh_is_collective = bool(ranks.all_reduce_max([self._masters_are_split])[0])
        if export_as is not None:
            everything = with_tensors(self.shards, self.masters()) + others
            hf_guard.check_complete(export_as.config, [shard for shard, _ in everything])
        if self._fp8:
            self._try_fp8_swap(self._fp8)

    def masters(self) -> list[torch.Tensor]:
        if not self._stepping:  # inside a step they are loaded, and the checks would only cost time
            self._require_masters(self.trained)
            # A swap copies the buffers right after this call, before it calls `prepare_write`.
            self._require_buffers()
        return self._fixed_masters or [master.values() for master in self.trained]

    def some_masters(self, indices: Iterable[int]) -> dict[int, torch.Tensor]:
        some = {index: self.trained[index] for index in indices}
        self._require_masters(some.values())
        return {index: master.values() for index, master in some.items()}

    def working(self) -> list[torch.Tensor]:
        self._require_model()
        if self._fp8:
            return [*map(self._fp8.working, self.trained)]
        return [master.working() for master in self.trained]

    def unaveraged(self) -> list[tuple[Shard, torch.Tensor]]:
        self._require_model()
        trained = {id(master.parameter) for master in self.trained}
        return [
            (replace(shard, owned=shard.owned and placement.first_replica), placement.tensor)
            for placement in place(self.modules)
            # Where ranks split the masters, a parameter without a master here has one elsewhere.
            if id(placement.tensor) not in trained
            and not (self._masters_are_split and placement.tensor.requires_grad)
            for shard in self._rename(placement.shards)
        ]

    def _find_masters(self) -> Masters:
        if all(map(fsdp.is_wrapped, self.modules)):
            return fsdp.masters_of(self.modules, self._optimizer)
        optimizers.refuse_options(self._optimizer, self.modules)
        self._require_model()
        return optimizers.masters_of(self.modules, self._optimizer)

    def _shards_of(self, master: Master, placements: dict[int, Placement]) -> list[Shard]:
        placement = placements.get(id(master.parameter))
        if placement is None:
            raise InputError(
                f"The optimizer trains a parameter of shape {tuple(master.parameter.shape)} that "
                f"is not in the model. Pass all of this rank's model chunks, as a list."
            )
        shards = self._rename(placement.shards)
        if master.begin is not None:
            shards = slice_shards(shards, master.begin, master.begin + master.values().numel())
        is_owner = placement.first_replica if master.owned is None else master.owned
        return [replace(shard, owned=shard.owned and is_owner) for shard in shards]

    def connect(self, listener: Listener) -> None:
        optimizer = self._optimizer
        if isinstance(optimizer, torch.optim.Optimizer):
            self.step_watcher = StepWatcher(self, [optimizer], listener)
        else:
            wrappers = {
                "step": self._step,
                "step_with_ready_grads": self._step,  # for loops that clip gradients themselves
                "zero_grad": self._zero_grad,
                "load_state_dict": self._load_optimizer,
            }
            for name, wrapper in wrappers.items():
                if hasattr(optimizer, name):
                    self.intercept(optimizer, name, partial(wrapper, listener))
        self._guard_swaps(listener)

    def _step(self, listener: Listener, step: Callable, *args: Any, **kwargs: Any) -> Any:
        if self._stepping:  # `step` calls `step_with_ready_grads`, and only the outer call counts
            return step(*args, **kwargs)
        self._require_live_weights()
        refuse_graph_capture()
        self._stepping = True
        try:
            listener.before_step()
            result = step(*args, **kwargs)
            applied, grad_norm = result[:2] if isinstance(result, tuple) else (result, None)
            if applied is None or applied:  # an optimizer that returns None never skips a step
                self._check_norm(grad_norm)
                listener.after_step()
        finally:
            self._stepping = False
        return result

    def _zero_grad(self, listener: Listener, zero_grad: Callable, *args: Any, **kwargs: Any) -> Any:
        # `pretrain` wraps `step` in a CUDA graph after `attach`. A replay runs no Python inside
        # that wrapper, so `step` is intercepted again, outside it.
        if type(self._optimizer.step).__name__ == "OptimizerCudaGraphWrapper":
            self.intercept(self._optimizer, "step", partial(self._step, listener))
        return zero_grad(*args, **kwargs)

    def _load_optimizer(self, listener: Listener, load: Callable, *args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        if optimizers.steps_taken(self._optimizer) > 1:  # a dummy step leaves 1
            listener.optimizer_restored()
        return result

    def _check_norm(self, norm: torch.Tensor | float | None) -> None:
        """Raise if a step with a non-finite gradient has spoilt the masters.

        Without a loss scale, Megatron applies a step whatever its gradient holds. A norm that
        merely overflowed clips the gradient to zero, and does no harm.
        """
        if isinstance(norm, torch.Tensor) and not norm.is_cpu:
            # In 0.21 with Transformer Engine the norm stays on the GPU, so it is read only once its
            # copy has arrived. That may be at another step on each rank, so no collective follows.
            self._pending_norms.append(HostCopy([norm]))
            while self._pending_norms and self._pending_norms[0].has_arrived():
                if not math.isfinite(earlier := self._pending_norms.popleft().result()[0].item()):
                    self._check_masters_finite(earlier, RESTART)
        elif norm is not None and not math.isfinite(norm):  # all ranks see the same norm
            with ranks.raise_on_all_ranks():
                self._check_masters_finite(float(norm), "The average is as it was before the step.")

    def _check_masters_finite(self, norm: float, outcome: str) -> None:
        for shard, master in with_tensors(self.shards, self.masters()):
            if not shard.view(master.detach()).isfinite().all():
                raise NonFiniteError(
                    f"Megatron applied a step whose gradient norm is {norm}, and {shard.key} now "
                    f"holds NaN or infinity: training has diverged. {outcome}"
                )

    def applied_steps(self) -> int | None:
        """A collective, because a rank may have no masters, and so no count of its own."""
        if fsdp.is_wrapped(self.modules[0]):
            return None  # Megatron's load takes a dummy step, even if it then finds no checkpoint
        [steps] = ranks.all_reduce_max([optimizers.steps_taken(self._optimizer)])
        return None if steps < 0 else int(steps)

    def seems_resumed(self) -> bool:
        return optimizers.may_be_restored(self._optimizer)

    def prepare_write(self) -> None:
        self._require_model()
        swap.finish_gathers(self._gathering)
        fsdp.drop_gathered(self.modules)
        if self._fp8:
            self._fp8.prepare_write()

    def refresh_model(self) -> None:
        if self._fp8:
            self._fp8.quantise()
        self._gather()

    def restore_model(self) -> None:
        if self._fp8:
            self._fp8.restore()
        self._gather()

    def _gather(self) -> None:
        """Send this rank's working weights to the other data-parallel ranks."""
        swap.gather(self._gathering)
        for gather in self._other_gathers:
            gather()
        if self._fp8:
            self._fp8.renew_transposes()
        for model in map(unwrapped, self.modules):
            if hasattr(model, "set_is_first_microbatch"):
                model.set_is_first_microbatch()  # drops Transformer Engine's cached FP8 weights

    @contextmanager
    def preserve_engine_state(self) -> Iterator[None]:
        with swap.preserve_forward_state(self.modules), swap.preserve_due_gathers(self._gathering):
            yield
        # Weights gathered inside the swap would otherwise still be used after the next step.
        fsdp.drop_gathered(self.modules)

    def _guard_swaps(self, listener: Listener) -> None:
        """Make training and checkpointing raise inside a swap."""

        def refuse(action: str, method: Callable, *args: Any, **kwargs: Any) -> Any:
            self._require_live_weights()
            listener.refuse_in_swap(action)
            return method(*args, **kwargs)

        def guard(owner: object, name: str, action: str) -> None:
            if hasattr(owner, name):
                self.intercept(owner, name, partial(refuse, action))

        def guard_backward(module: nn.Module, inputs: Any, outputs: Any) -> None:
            for output in tree_leaves(outputs):
                if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                    output.register_hook(lambda _: listener.refuse_in_swap("A backward pass"))

        for name in _OPTIMIZER_CHECKPOINTING:
            guard(self._optimizer, name, f"The optimizer's {name}()")
        for chunk in self.modules:
            # Every rank calls this before a step communicates. Raising only in the backward pass,
            # which starts on the last pipeline stage, would leave the other stages waiting.
            guard(chunk, "zero_grad_buffer", "zero_grad_buffer(), which starts a training step,")
            if fsdp.is_wrapped(chunk):  # its checkpoints do not go through the model's own methods
                for name in ("state_dict_for_save_checkpoint", "load_state_dict"):
                    guard(chunk, name, f"The model's {name}()")
                    guard(chunk.module, name, f"The model's {name}()")
            model = unwrapped(chunk)
            self.on_disconnect.enter_context(model.register_forward_hook(guard_backward))
            for name in _MODEL_CHECKPOINTING:
                guard(model, name, f"The model's {name}()")

    def _try_fp8_swap(self, weights: FP8Weights) -> None:
        """Each job tries a swap, as no test covers every card and Transformer Engine release."""
        with self.preserve_engine_state():
            swap.finish_gathers(self._gathering)
            fault = weights.try_swap(self._gather)
        with ranks.raise_on_all_ranks(UnsupportedError, "Trying a swap"):
            if fault:
                raise UnsupportedError(f"A trial swap {fault}. {optimizers.DROP_FP8}")

    # Offloading: RL frameworks and Megatron itself free a tensor's memory between uses, and keep
    # its values in a copy that only they know of. A tensor that `.cpu()` moved needs no care.

    @contextmanager
    def around_weight_swap(self) -> Iterator[None]:
        self._require_model()
        try:
            yield
        finally:
            if any(map(_is_freed, self._stored_weights())):
                self._offloaded_in_swap = True
                self._require_live_weights()

    def _require_live_weights(self) -> None:
        if self._offloaded_in_swap:
            raise UsageError(
                "The model was offloaded inside `with bema.swapped()`, so the live weights could "
                "not be put back, and its copy on the host holds the averaged ones. Restart from a "
                "checkpoint, and offload after the block."
            )

    def _require_model(self) -> None:
        self._require_live_weights()
        _require_loaded(self._stored_weights(), "The model's parameters")
        self._require_buffers()

    def _require_buffers(self) -> None:
        for chunk in self.modules:  # the data-parallel wrapper's own `buffers` hides torch's
            _require_loaded(unwrapped(chunk).buffers(), "The model's buffers")

    def _require_masters(self, masters: Iterable[Master]) -> None:
        # Where a working weight stands in for a master, `values` takes a view of the parameter.
        # That fails if it has been freed, so the parameter itself is checked.
        holders = (m.parameter if m.stepped is None else m.values() for m in masters)
        _require_loaded(holders, "The master weights")

    def _stored_weights(self) -> Iterator[torch.Tensor]:
        for chunk in self.modules:
            weights = fsdp.held_weights(chunk) if fsdp.is_wrapped(chunk) else chunk.parameters()
            yield from map(fp8_weights.storage_of, weights)

    @property
    def exported_model(self) -> Any:
        return self._export_as

    def as_exported(self, pieces: list[LazyShard]) -> list[LazyShard]:
        return self._rename_exports(pieces)

    def derive_hf_export(self, overrides: Mapping[str, Any]) -> None:
        """Export as the Hugging Face model that equals this one, or say why there is none.

        `shards` keep Megatron's names, so that a saved state loads whatever the outcome.
        """
        models = [unwrapped(chunk) for chunk in self.modules]
        shards = [shard for some in self.shards for shard in some]
        shards += [shard for shard, _ in self.unaveraged()]
        try:
            with ranks.raise_on_all_ranks(InputError, "Deriving the Hugging Face config"):
                hf_guard.check_class(models[0])
                hf_guard.check_settings(models[0].config)
                config = nearest_config(models[0], overrides)
                hf_guard.check_same_function(config, models[0])
                for model in models:
                    hf_guard.check_layers(model)
                names = HuggingFaceNames(Architecture.of(config))
                renamed = names(shards)
            hf_guard.check_complete(config, renamed)
        except (InputError, UnsupportedError) as cause:
            if ranks.rank() == 0:
                warnings.warn(
                    f"Exports will have Megatron's names, because the nearest Hugging Face class "
                    f"does not fit the model. {cause}",
                    stacklevel=5,
                )
        else:
            self._export_as, self._rename_exports = HuggingFaceModel(config), names.lazy


def _is_freed(tensor: torch.Tensor) -> bool:
    """Offloading resizes a tensor's storage to 0, and leaves its shape."""
    return not tensor.untyped_storage().nbytes() and tensor.numel() > 0


def _require_loaded(tensors: Iterable[torch.Tensor], what: str) -> None:
    if any(map(_is_freed, tensors)):
        raise UsageError(
            f"{what} are offloaded: their storage has been resized to 0. Nothing was changed. Load "
            f"them back before this call."
        )
