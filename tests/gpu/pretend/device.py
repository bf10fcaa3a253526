"""Where each tensor pretends to be, and how far the device has come with its queue."""

import contextlib
import functools
import warnings
import weakref

import torch

HOST = torch.device("cpu")
EITHER = "either"
"""The tag of what torch allocates inside C++, until an operation shows where it belongs."""

current = 0
sync_debug_mode = "default"
generator = torch.Generator()
storages = weakref.WeakSet()
"""Those on a device."""
registered = {}
"""The sizes of page-locked ranges of host memory, by address."""
queued = finished = 0
"""Counts of the copies to the host and the events that the device was given, and has done."""

real = torch._C.TensorBase
unchecked = torch._C._DisableTorchDispatch


def patch(owner, name):
    """Replace `owner.name` by the decorated function, which gets the original first."""

    def decorate(replacement):
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args, **kwargs):
            return replacement(original, *args, **kwargs)

        setattr(owner, name, patched)
        return replacement

    return decorate


def parse(device):
    """As torch reads a `device` argument: a number, or a bare "cuda", means a GPU."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", current)
    return HOST if device.type == "cpu" else device


def storage_of(tensor):
    """Tags are on storages, so that views and `tensor.data = ...` keep them."""
    with torch._C.DisableTorchFunction():
        while hasattr(tensor, "__tensor_flatten__"):  # as a DTensor, which wraps its local part
            tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        return real.untyped_storage(tensor)


def tag_of(tensor):
    storage = storage_of(tensor)
    return getattr(storage, "tag", storage.device)


def where(tensor):
    return HOST if (found := tag_of(tensor)) is EITHER else found


def tag(tensor, device):
    if (storage := storage_of(tensor)).device == HOST:
        storage.tag = device
        if device not in (HOST, EITHER):
            storages.add(storage)
    return tensor


def is_pinned(tensor):
    storage = storage_of(tensor)
    inside = (0 <= storage.data_ptr() - start < size for start, size in registered.items())
    return getattr(storage, "pinned", False) or any(inside)


def enqueue():
    global queued
    queued += 1
    return queued


def catch_up(mark=None):
    global finished
    finished = max(finished, queued if mark is None else mark)


def wait(cause, mark=None):
    """The host waits for the device. The words are CUDA's, so that one test serves both."""
    catch_up(mark)
    message = f"called a synchronizing CUDA operation: {cause}"
    if sync_debug_mode == "error":
        raise RuntimeError(message)
    if sync_debug_mode == "warn":
        warnings.warn(message, stacklevel=2)


def check_arrived(tensor, use):
    if getattr(storage_of(tensor), "arrives", 0) > finished:
        raise RuntimeError(f"{use} uses a host tensor that the device may still be copying to.")


def transfer(source, target, non_blocking):
    """Account for a copy. Only one to pinned memory lets the host go on before it has arrived."""
    to_host, from_host = where(target) == HOST, where(source) == HOST
    if to_host and from_host:
        check_arrived(source, "copy_")
    elif to_host and non_blocking and is_pinned(target):
        storage_of(target).arrives = enqueue()
    elif (to_host or (from_host and not non_blocking)) and source.numel():
        wait(f"a copy from {where(source)} to {where(target)}")


@contextlib.contextmanager
def random_numbers():
    """Let the block draw from the device's generator, and leave the host's alone."""
    host = torch.default_generator
    with unchecked():
        kept = host.get_state()
        host.set_state(generator.get_state())
    try:
        yield
    finally:
        with unchecked():
            generator.set_state(host.get_state())
            host.set_state(kept)
