"""Lets Megatron-Core, which assumes a GPU, train on a CPU.

Only the device is faked: models, schedules, optimizers and collectives stay Megatron's own. The
patches change torch for the whole process, so `import scale_bema` and `attach` never apply them.
"""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")
_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")


@functools.cache
def patch_if_no_gpu() -> None:
    """Make "cuda" mean the CPU. Does nothing where there is a GPU."""
    if torch.cuda.is_available():
        return
    _patch_devices()
    _patch_named_devices()
    _patch_streams()
    _patch_random()
    _patch_experts()
    _patch_offload()
    _patch_uneven_all_gather()
    _patch_gather_in_place()
    # Megatron compiles many small functions, which takes minutes here and gains nothing.
    torch.compiler.set_stance("force_eager")


def _patch_devices() -> None:
    # torch caches which functions `with torch.device(...)` redirects. Were the cache filled with
    # the wrappers, `from_pretrained` would leave rotary tables uninitialised.
    torch.utils._device._device_constructors()
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    _set(torch.cuda, current_device=lambda: _CPU)
    _set(torch.Tensor, cuda=lambda tensor, *args, **kwargs: tensor, type=_type_as_on_gpu)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return make


def _type_as_on_gpu(tensor: torch.Tensor, dtype: Any = None, **kwargs: Any) -> Any:
    """Megatron's optimizers tell precisions apart by names like "torch.cuda.HalfTensor"."""
    real_type: Any = torch._C.TensorBase.type
    if dtype is None:
        return real_type(tensor).replace("torch.", "torch.cuda.")
    if isinstance(dtype, str):
        dtype = dtype.replace(".cuda", "")
    return real_type(tensor, dtype, **kwargs)


class _CpuOnlyTorch:
    """The `torch` module, except that every device is the CPU."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def device(self, *args: Any) -> torch.device:
        return _CPU


def _patch_named_devices() -> None:
    """In 0.21, two modules call `torch.device("cuda", index)`. Give them their own `torch`."""
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.pipeline_parallel import schedules

    for module in (rotary_pos_embedding, schedules):
        _set(module, torch=_CpuOnlyTorch())


class _NoOpStream:
    """Replaces CUDA streams and events. CPU work is synchronous, so nothing needs to wait."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _no_op(self, *args: Any, **kwargs: Any) -> "_NoOpStream":
        return self

    record = record_event = synchronize = wait = wait_event = wait_stream = _no_op


def _patch_streams() -> None:
    _set(
        torch.cuda,
        Stream=_NoOpStream,
        current_stream=_NoOpStream,
        default_stream=_NoOpStream,
        stream=contextlib.nullcontext,
        synchronize=lambda device=None: None,
        is_current_stream_capturing=lambda: False,
    )
    _set(torch.Tensor, record_stream=lambda tensor, stream: None)
    warnings.filterwarnings("ignore", ".*CUDA_DEVICE_MAX_CONNECTIONS")


def _patch_random() -> None:
    """Let Megatron's tracker switch the CPU's generator, as it would a GPU's."""
    from megatron.core.tensor_parallel import random

    for module in (torch.cuda, torch.cuda.random):
        _set(
            module,
            get_rng_state=lambda device=None: torch.get_rng_state(),
            manual_seed=torch.default_generator.manual_seed,
        )
    _set(random, _set_cuda_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state))
    # The tracker warns when the CPU's generator is used inside `fork()`, as it now always is.
    logging.getLogger(random.__name__).setLevel(logging.ERROR)


def _patch_experts() -> None:
    from megatron.core.transformer.moe import moe_utils

    # 0.16 reads this name, and defines it only if Transformer Engine is installed.
    if not hasattr(moe_utils, "te_general_gemm"):
        _set(moe_utils, te_general_gemm=None)
    exchange = torch.distributed.all_to_all_single

    # Megatron's token dispatcher converts split sizes to lists only when they are on a GPU.
    def all_to_all_single(*tensors: Any, **options: Any) -> Any:
        for name in ("input_split_sizes", "output_split_sizes"):
            if isinstance(options.get(name), torch.Tensor):
                options[name] = options[name].tolist()
        return exchange(*tensors, **options)

    _set(torch.distributed, all_to_all_single=all_to_all_single)


class _TwoDevices(TorchFunctionMode):
    """Makes `is_cuda` true for every tensor, except those that derive from a call of `cpu()`."""

    def __init__(self) -> None:
        super().__init__()
        self._on_host: set[torch.Tensor] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return args[0] not in self._on_host
        result = func(*args, **(kwargs or {}))
        to_host = func is torch.Tensor.cpu or args[0] in self._on_host
        if to_host and isinstance(result, torch.Tensor):
            self._on_host.add(result)
        return result


def _patch_offload() -> None:
    """Let the offloading optimizer tell its copies on the host from the originals."""
    from megatron.core.optimizer import HybridDeviceOptimizer, optimizer_config

    divide = HybridDeviceOptimizer._get_sub_optimizer_param_groups

    def divide_between_devices(*args: Any) -> Any:
        with _TwoDevices():
            return divide(*args)

    _set(HybridDeviceOptimizer, _get_sub_optimizer_param_groups=divide_between_devices)
    _set(torch.Tensor, pin_memory=lambda tensor: tensor)
    # The precision-aware config asks for Transformer Engine's version even where it needs none.
    _set(optimizer_config, is_te_min_version=lambda version: False)


def _patch_uneven_all_gather() -> None:
    """The layer-wise optimizer gathers tensors of different sizes, which gloo refuses.

    It also waits only for its last gather, and gloo does not finish them in order.
    """
    gather = torch.distributed.all_gather

    def all_gather(tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False) -> Any:
        if all(output.shape == tensor.shape for output in tensor_list):
            work = gather(tensor_list, tensor, group, True)
            work.wait()
            return work if async_op else None
        tensor_list[torch.distributed.get_rank(group)].copy_(tensor)
        for rank, output in enumerate(tensor_list):
            work = torch.distributed.broadcast(output, group=group, group_src=rank, async_op=True)
            work.wait()
        return work if async_op else None

    _set(torch.distributed, all_gather=all_gather)


def _patch_gather_in_place() -> None:
    """gloo gathers the weights through a copy of them all, where NCCL works in place."""
    from megatron.core.distributed import param_and_grad_buffer

    gather = param_and_grad_buffer.dist_all_gather_func

    def in_place(whole: torch.Tensor, own: torch.Tensor, group: Any, async_op: bool) -> None:
        if async_op:
            gather(whole, own, group=group, async_op=True)
            return
        for rank, part in enumerate(whole.data.chunk(group.size())):
            torch.distributed.broadcast(part, group=group, group_src=rank)

    _set(param_and_grad_buffer, dist_all_gather_func=in_place)


def _set(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)
