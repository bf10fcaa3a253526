"""Every operator passes through here: its devices are checked, and its results are tagged."""

import atexit
import contextlib
import threading

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.pretend import device, nccl
from tests.gpu.pretend.device import EITHER, HOST

# These give the host a value, or need one for the shape of their result.
WAITING = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "bincount"),
    *("masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
METADATA = {"set_", "is_same_size", "is_set_to", "_has_compatible_shallow_copy_type"}
FAKE = torch._C._TorchDispatchModeKey.FAKE


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # it is off, and takes seconds to import

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func._opname
        if torch._C._get_dispatch_mode(FAKE) or FakeTensor in types:  # DTensor works out a shape
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass calls again, with plain tensors
        inputs = [*tensors_in(args), *tensors_in(kwargs.values())]
        if name in METADATA or func.is_view or any(tensor.is_meta for tensor in inputs):
            return func(*args, **kwargs)
        if name.startswith("_foreach_"):
            return _for_each(func, name, args, kwargs)
        if "c10d" in func.namespace:
            nccl.check(func, args, inputs)
        found = _check(name, args, inputs)
        draws = torch.Tag.nondeterministic_seeded in func.tags and found not in (HOST, EITHER)
        with device.random_numbers() if draws else contextlib.nullcontext():
            result = func(*args, **kwargs)
        _tag_new([result], found)
        return result


def _for_each(func, name, args, kwargs):
    """Each place in the lists may be on a device of its own."""
    places = []
    for index in range(len(args[0])):
        row = [arg[index] if isinstance(arg, list | tuple) else arg for arg in args]
        places.append(_check(name.removeprefix("_foreach_"), row, [*tensors_in(row)]))
    results = func(*args, **kwargs)
    for result, found in zip(results or args[0], places, strict=True):
        _tag_new([result], found)
    return results


def _check(name, args, inputs):
    """The device that an operator runs on."""
    if name == "copy_" and len(inputs) == 2:
        target, source = inputs
        if EITHER in map(device.tag_of, inputs):
            return device.tag_of(source if device.tag_of(target) is EITHER else target)
        device.transfer(source, target, non_blocking=len(args) > 2 and args[2])
        return device.tag_of(target)
    if name in INDEXING and device.where(args[0]) != HOST:
        indices = [*tensors_in(args[1])]
        if any(i.dtype == torch.bool or device.tag_of(i) == HOST for i in indices):
            device.wait(f"{name} by a mask, or by indices on the host")
        inputs = [tensor for tensor in inputs if not any(tensor is index for index in indices)]
    # A host scalar goes into a kernel as a number, unless it is to be written.
    written = inputs[0] if inputs and name.endswith("_") else None
    places = {
        place
        for tensor in inputs
        if (place := device.tag_of(tensor)) != HOST or tensor.dim() or tensor is written
    }
    if len(known := places - {EITHER}) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} got "
            f"{' and '.join(sorted(map(str, known)))}."
        )
    found = known.pop() if known else EITHER if places or not inputs else HOST
    if found == HOST and not name.endswith("_like") and not name.startswith("new_"):
        for tensor in inputs:
            device.check_arrived(tensor, name)
    elif found not in (HOST, EITHER) and name in WAITING:
        device.wait(name)
    return found


def _tag_new(results, found):
    for tensor in tensors_in(results):
        if getattr(device.storage_of(tensor), "tag", EITHER) is EITHER:
            device.tag(tensor, found)


def install():
    push, pop = torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack

    @device.patch(threading.Thread, "_bootstrap_inner")
    def _(run, thread):
        push(Operators())
        try:
            run(thread)
        finally:
            pop(None)

    push(Operators())
    atexit.register(pop, None)
