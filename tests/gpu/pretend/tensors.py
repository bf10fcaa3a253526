"""The calls that name a device: factories, moves, and a tensor's own attributes."""

import contextlib
from collections import defaultdict

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from tests.gpu.pretend import device
from tests.gpu.pretend.device import HOST, parse, patch, real, tag, where

FROM_DATA = ("tensor", "as_tensor", "asarray")
FROM_SHAPE = (
    *("arange", "empty", "empty_strided", "eye", "full", "linspace", "ones", "rand", "randint"),
    *("randn", "randperm", "scalar_tensor", "tril_indices", "triu_indices", "zeros"),
)
LIKE = [f"{name}_like" for name in ("empty", "full", "ones", "rand", "randint", "randn", "zeros")]
NEW = [f"new_{name}" for name in ("empty", "empty_strided", "full", "ones", "tensor", "zeros")]


def _default_device():
    contexts = [m for m in _get_current_function_mode_stack() if isinstance(m, DeviceContext)]
    return contexts[-1].device if contexts else HOST


def _make(factory, *args, **kwargs):
    name, target, pinned = factory.__name__, kwargs.get("device"), kwargs.pop("pin_memory", False)
    first = (*args, *kwargs.values())[0]
    like = first if name in (*FROM_DATA, *LIKE, *NEW) else kwargs.get("out")
    if target is None:
        target = where(like) if isinstance(like, torch.Tensor) else _default_device()
    target = parse(target)
    if target.type not in ("cpu", "cuda") or isinstance(first, torch._subclasses.FakeTensor):
        return factory(*args, **kwargs)
    kwargs["device"] = HOST
    if name in FROM_DATA and isinstance(like, torch.Tensor):
        return factory(like.to(target), *args[1:], **kwargs)
    if name in (*FROM_DATA, "new_tensor") and target != HOST:
        return tag(factory(*args, **kwargs).clone(), HOST).to(target)
    draws = name in FROM_SHAPE and name.startswith("rand") and target != HOST
    with device.random_numbers() if draws else contextlib.nullcontext():
        made = tag(factory(*args, **kwargs), target)
    device.storage_of(made).pinned = pinned
    return made


class Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, target, non_blocking):
        ctx.source = where(tensor)
        moved = tag(torch.empty_like(tensor, pin_memory=non_blocking and target == HOST), target)
        return moved.copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.source), None, None


def _to(tensor, *args, copy=False, **kwargs):
    if args and type(args[0]) is int:  # torch itself would look for a real accelerator
        args = parse(args[0]), *args[1:]
    target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        target = where(args[0])
    source, target = where(tensor), where(tensor) if target is None else parse(target)
    options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
    if "meta" in (source.type, target.type):
        return real.to(tensor, HOST if target.type == "cuda" else target, copy=copy, **options)
    converted = real.to(tensor, copy=copy and target == source, **options)
    if target == source:
        return converted
    if device.tag_of(tensor) is device.EITHER:
        return tag(converted.clone(), target)
    return Move.apply(converted, target, non_blocking)


def _type(tensor, dtype=None, **kwargs):
    if dtype is None:
        return real.type(tensor).replace("torch.", "torch.cuda." if tensor.is_cuda else "torch.")
    return real.type(tensor, dtype.replace(".cuda", "") if isinstance(dtype, str) else dtype)


def _numpy(tensor, *, force=False):
    if tensor.is_cuda and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy.")
    device.check_arrived(tensor, "numpy")
    return real.numpy(tensor.cpu(), force=force)


def _tolist(tensor):
    device.check_arrived(tensor, "tolist")
    return real.tolist(tensor.cpu())


def _pin_memory(tensor, *_):
    if tensor.is_cuda:
        raise RuntimeError("Only dense CPU tensors can be pinned.")
    return tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def _group_by_device_and_dtype(lists, with_indices=False):
    groups = defaultdict(list)
    for index, tensor in enumerate(lists[0]):
        groups[tensor.device, tensor.dtype].append(index)
    return {
        key: ([[each[i] for i in own] if each else [] for each in lists], own * with_indices)
        for key, own in groups.items()
    }


def install():
    _device_constructors()  # torch caches these, and must not see the patched ones
    for name in (*FROM_DATA, *FROM_SHAPE, *LIKE):
        patch(torch, name)(_make)
    for name in NEW:
        patch(torch.Tensor, name)(_make)
    attributes = {
        "device": property(where),
        "is_cuda": property(lambda tensor: where(tensor).type == "cuda"),
        "is_cpu": property(lambda tensor: where(tensor) == HOST),
        "get_device": lambda tensor: where(tensor).index if tensor.is_cuda else -1,
        "to": _to,
        "cpu": lambda tensor, **kwargs: _to(tensor, HOST, **kwargs),
        "cuda": lambda t, device=None, **kwargs: _to(
            t, "cuda" if device is None else device, **kwargs
        ),
        "type": _type,
        "type_as": _to,
        "numpy": _numpy,
        "tolist": _tolist,
        "pin_memory": _pin_memory,
        "is_pinned": lambda tensor, *_, **__: device.is_pinned(tensor),
        "record_stream": lambda tensor, stream: None,
        "_make_wrapper_subclass": staticmethod(_make_wrapper_subclass),
    }
    for name, value in attributes.items():
        setattr(torch.Tensor, name, value)
    torch._C._group_tensors_by_device_and_dtype = _group_by_device_and_dtype

    @patch(torch.UntypedStorage, "clone")
    def _(clone, storage):  # as in a deep copy
        with device.unchecked():
            twin = clone(storage)
        twin.tag = getattr(storage, "tag", storage.device)
        return twin

    @patch(torch.UntypedStorage, "to")
    def _(to, storage, *, device, **_):  # as under torch.load's `map_location`
        twin = storage.clone()
        twin.tag = parse(device)
        return twin


def _make_wrapper_subclass(*args, **kwargs):
    if parse(kwargs.get("device") or HOST).type == "cuda":
        kwargs["device"] = HOST
    return real._make_wrapper_subclass(*args, **kwargs)
