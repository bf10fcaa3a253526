"""Where each of DeepSpeed's optimizers keeps the master and working weights.

At stage 0, every data-parallel rank has all of both. At stages 1 and 2, it has all working weights
and one slice of the masters. At stage 3, it has one slice of each. Nearly every attribute that is
read here is private to DeepSpeed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import deepspeed.comm as dist
import torch
from deepspeed.runtime.utils import all_gather_dp_groups

from scale_bema.engines.deepspeed import cpu, zero3
from scale_bema.engines.deepspeed.placement import Placement
from scale_bema.engines.deepspeed.zero3 import Gathered
from scale_bema.errors import UnsupportedError
from scale_bema.sharding.shard import Shard, slice_shards

Locate = Callable[[torch.Tensor], Placement]
"""Finds a parameter's place in the whole model."""
Tensors = list[torch.Tensor]


class Partitions(ABC):
    """One kind of optimizer's tensors. Entry i of each list describes the same weights."""

    # `DeepSpeedAdapter` copies these two attributes, and forwards its methods of the same names.
    refresh_is_collective = False
    masters_hidden_by: str | None = None

    def __init__(self, engine: Any) -> None:
        self.optimizer = engine.optimizer

    @abstractmethod
    def parameters(self) -> Sequence[Tensors]:
        """For each master tensor, the model's parameters whose weights it holds."""

    @abstractmethod
    def masters(self) -> Tensors: ...

    @abstractmethod
    def working(self) -> Tensors: ...

    def shards(self, locate: Locate) -> list[list[Shard]]:
        """The layout without partitioning: each master holds its parameters back to back."""
        result = []
        for parameters in self.parameters():
            shards, at = [], 0
            for parameter in parameters:
                shards += slice_shards(locate(parameter).replicated(), 0, parameter.numel(), at=at)
                at += parameter.numel()
            result.append(shards)
        return result

    def inner_optimizer(self, index: int) -> torch.optim.Optimizer:
        """The inner torch optimizer, which updates master `index` and keeps its moments."""
        return self.optimizer.optimizer

    def prepare_write(self) -> None:  # noqa: B027
        """Comes before a write to `working()`."""

    def refresh_model(self) -> None:  # noqa: B027
        """Comes after it, and sends what this rank wrote to the others that need it."""

    def swapping(self) -> AbstractContextManager[None]:
        """Surround a swap, with all of its writes."""
        return nullcontext()


class Plain(Partitions):
    """Stage 0 in fp32: a torch optimizer on the parameters themselves."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        groups = self.optimizer.param_groups
        self._trained = [p for group in groups for p in group["params"] if p.requires_grad]

    def parameters(self) -> Sequence[Tensors]:
        return [[parameter] for parameter in self._trained]

    def masters(self) -> Tensors:
        return self._trained

    def working(self) -> Tensors:
        return self._trained

    def inner_optimizer(self, index: int) -> torch.optim.Optimizer:
        return self.optimizer


class Unfused(Partitions):
    """Stage 0 in half precision: one master for each parameter."""

    def parameters(self) -> Sequence[Tensors]:
        return [[parameter] for parameter in self.working()]

    def masters(self) -> Tensors:
        return [master for group in self.optimizer.fp32_groups for master in group]

    def working(self) -> Tensors:
        return [parameter for group in self.optimizer.fp16_groups for parameter in group]


class Flat(Partitions):
    """Each group's parameters are views of one flat buffer of working weights."""

    _flat_groups: str
    """The optimizer's attribute with the buffers."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._offsets = [[p.storage_offset() for p in group] for group in self.parameters()]

    def prepare_write(self) -> None:
        # When AutoTP has gathered a parameter, as in `save_16bit_model`, it leaves it a copy.
        flats = getattr(self.optimizer, self._flat_groups)
        for group, offsets, flat in zip(self.parameters(), self._offsets, flats, strict=True):
            for parameter, offset in zip(group, offsets, strict=True):
                if parameter.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr():
                    view = flat.data.as_strided((parameter.numel(),), (1,), offset)
                    parameter.data = view.view_as(parameter).copy_(parameter.data)


class Fused(Flat):
    """Stage 0 in half precision with FusedAdam: one flat master for each group."""

    _flat_groups = "fp16_groups_flat"

    def parameters(self) -> Sequence[Tensors]:
        return self.optimizer.fp16_groups

    def masters(self) -> Tensors:
        return self.optimizer.fp32_groups_flat

    def working(self) -> Tensors:
        return self.optimizer.fp16_groups_flat


class Zero12(Flat):
    """Stages 1 and 2: every rank has a group's flat working weights, and masters of one slice."""

    refresh_is_collective = True
    # The names of the optimizer's attributes.
    _groups, _flat_groups = "bit16_groups", "bit16_groups_flat"
    _masters, _slices = "single_partition_of_fp32_groups", "parallel_partitioned_bit16_groups"

    def parameters(self) -> Sequence[Tensors]:
        return getattr(self.optimizer, self._groups)

    def masters(self) -> Tensors:
        return getattr(self.optimizer, self._masters)

    def working(self) -> Tensors:
        slices, groups = getattr(self.optimizer, self._slices), self.optimizer.real_dp_process_group
        return [own[dist.get_rank(group)] for own, group in zip(slices, groups, strict=True)]

    def shards(self, locate: Locate) -> list[list[Shard]]:
        # Read each parameter's offset from its storage: DeepSpeed's own `_hp_mapping` is wrong
        # under `round_robin_gradients` and with alignment padding.
        result = []
        for parameters, own in zip(self.parameters(), self.working(), strict=True):
            shards = []
            for parameter in parameters:
                placement = locate(parameter)
                if parameter.untyped_storage().data_ptr() != own.untyped_storage().data_ptr():
                    raise UnsupportedError(
                        f"{placement.shards[0].key} has been moved out of ZeRO's flat buffer, so "
                        f"the optimizer no longer trains it."
                    )
                # This rank's slice, counted from the parameter's start. It may miss the parameter.
                begin = int(own.storage_offset() - parameter.storage_offset())
                shards += slice_shards(placement.shards, begin, begin + own.numel())
            result.append(shards)
        return result

    def refresh_model(self) -> None:
        # Not `update_lp_params`, which first copies the masters over the swapped-in weights.
        all_gather_dp_groups(
            groups_flat=getattr(self.optimizer, self._flat_groups),
            partitioned_param_groups=getattr(self.optimizer, self._slices),
            dp_process_group=self.optimizer.real_dp_process_group,
            start_alignment_factor=self.optimizer.nccl_start_alignment_factor,
            allgather_bucket_size=self.optimizer.allgather_bucket_size,
        )


class BF16(Zero12):
    """BF16_Optimizer: stage 1's layout under other names."""

    _groups, _flat_groups = "bf16_groups", "bf16_groups_flat"
    _masters, _slices = "fp32_groups_flat_partition", "bf16_partitioned_groups"


class Zero3(Partitions):
    """Stage 3: a rank has an equal slice of every parameter, in flat sub-groups."""

    refresh_is_collective = True

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        cpu.wait_for_every_gather()
        self._engine = engine
        self._trained = [p for group in self.optimizer.fp16_groups for p in group]
        self._swaps: list[Gathered] = []  # one for each open swap, with the innermost last

    def parameters(self) -> Sequence[Tensors]:
        return self.optimizer.fp16_groups

    def masters(self) -> Tensors:
        return self.optimizer.fp32_partitioned_groups_flat

    def working(self) -> Tensors:
        return self.optimizer.fp16_partitioned_groups_flat

    def shards(self, locate: Locate) -> list[list[Shard]]:
        def slice_of(parameter: torch.Tensor) -> list[Shard]:
            _, at, _ = self.optimizer.grad_position[self.optimizer.get_param_id(parameter)]
            return locate(parameter).zero3_slice(at)

        return [[shard for p in group for shard in slice_of(p)] for group in self.parameters()]

    def inner_optimizer(self, index: int) -> torch.optim.Optimizer:
        # With partial offload, the sub-groups that stay on the device have their own optimizer.
        on_device = getattr(self.optimizer, "subgroup_to_device", {}).get(index, "cpu") != "cpu"
        return self.optimizer.backup_optimizer if on_device else self.optimizer.optimizer

    def prepare_write(self) -> None:
        # Outside a swap, a load may write to frozen parameters too.
        everything = self._engine.module.parameters()
        self._gathered = self._swaps[-1] if self._swaps else Gathered(self._engine, everything)
        self._gathered.release()

    def refresh_model(self) -> None:
        self._gathered.regather()
        del self._gathered

    @contextmanager
    def swapping(self) -> Iterator[None]:
        self._swaps.append(Gathered(self._engine, self._trained, keep_edits=True))
        try:
            yield
        finally:
            self._swaps.pop().restore_edits()


class SuperOffload(Zero3):
    """Another process steps the masters during the backward pass, and may roll them back.

    So the average follows the working weights.
    """

    masters_hidden_by = "SuperOffload"

    def masters(self) -> Tensors:
        return self.working()


class NVMe(Zero3):
    """Stage 3 with NVMe offload, parameter by parameter: a sub-group may have no flat buffer."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.masters_hidden_by = "NVMe offload" if self.optimizer.swap_optimizer else None

    def parameters(self) -> Sequence[Tensors]:
        return [[parameter] for parameter in self._trained]

    def masters(self) -> Tensors:
        if self.masters_hidden_by:
            return self.working()  # the masters are on disk between steps
        groups = self.optimizer.fp16_partitioned_groups
        return [
            master
            for flat, group in zip(super().masters(), groups, strict=True)
            for master in flat.data.split([p.ds_numel for p in group])
        ]

    def working(self) -> Tensors:
        return [zero3.local_partition(parameter) for parameter in self._trained]

    def shards(self, locate: Locate) -> list[list[Shard]]:
        return [locate(parameter).zero3_slice() for parameter in self._trained]


# A subclass does not match, since it may write to the weights at other times than in `step`.
_BY_OPTIMIZER: dict[str, type[Partitions]] = {
    "DeepSpeedZeroOptimizer_Stage3": Zero3,
    "SuperOffloadOptimizer_Stage3": SuperOffload,
    "DeepSpeedZeroOptimizer": Zero12,
    "BF16_Optimizer": BF16,
    "FP16_Optimizer": Fused,
    "FP16_UnfusedOptimizer": Unfused,
}


def partitions_of(engine: Any) -> Partitions:
    """The layout of this engine's optimizer. An unsupported set-up is refused by name."""
    optimizer = engine.optimizer
    name = type(optimizer).__name__
    if optimizer is None or name == "DeepSpeedZeRoOffload":
        raise UnsupportedError("This DeepSpeed engine has no optimizer, so it has no steps.")
    if engine.is_deepcompile_enabled() and engine.zero_optimization_partition_weights():
        raise UnsupportedError(
            "DeepCompile under ZeRO-3 is not supported: it keeps gathered weights out of a swap's "
            "reach."
        )
    kind = _BY_OPTIMIZER.get(name, Plain if optimizer is engine.basic_optimizer else None)
    if kind is None:
        raise UnsupportedError(
            f"DeepSpeed's {name} is not supported: its weights cannot be mapped."
        )
    # Stages 1 and 2 take "nvme" to mean "cpu".
    if kind is Zero3 and (optimizer.swap_optimizer or optimizer.params_in_nvme_and_cpu):
        return NVMe(engine)
    return kind(engine)
