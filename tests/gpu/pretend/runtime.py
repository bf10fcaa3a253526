"""`torch.cuda` and `torch.accelerator`: cards, streams, events, generators and memory."""

import functools
import time
from types import SimpleNamespace

import torch

from tests.gpu.pretend import device
from tests.gpu.pretend.device import generator, parse, patch

CARD = SimpleNamespace(
    name="Pretend GPU",
    major=9,
    minor=0,
    total_memory=8 << 30,
    multi_processor_count=1,
    L2_cache_size=1 << 10,
)


def nothing(*args, **kwargs):
    pass


def always(value):
    return lambda *args, **kwargs: value


class Handle:
    def __reduce__(self):
        raise TypeError(f"cannot pickle '{type(self).__name__}' object")


class Event(Handle):
    def __init__(self, *args, **kwargs):
        self._mark, self._time = 0, None

    def record(self, stream=None):
        self._mark, self._time = device.enqueue(), time.perf_counter()

    def query(self):
        return self._mark <= device.finished

    def synchronize(self):
        if not self.query():
            device.wait("Event.synchronize", self._mark)

    def elapsed_time(self, end):
        return 1e3 * (end._time - self._time)

    wait = nothing


class Stream(Handle):
    """All streams share one queue."""

    def __init__(self, device=None, *args, **kwargs):
        self.device = parse("cuda" if device is None else device)

    def __enter__(self):
        return self

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return device.finished == device.queued

    def synchronize(self):
        device.wait("Stream.synchronize")

    __exit__ = wait_event = wait_stream = nothing
    is_capturing = always(False)


class Cudart:
    def cudaHostRegister(self, address, size, flags):
        if any(address < at + n and at < address + size for at, n in device.registered.items()):
            return 712  # cudaErrorHostMemoryAlreadyRegistered
        device.registered[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del device.registered[address]
        return 0


def _check_error(code):
    if code:
        raise RuntimeError(f"CUDA error {code}")


def _allocated(*args, **kwargs):
    return sum(storage.nbytes() for storage in list(device.storages))


def _set(owner, **attributes):
    for name, value in attributes.items():
        setattr(owner, name, value)


def install(count):
    def exchange_device(target):
        before = device.current
        if target != -1:
            if parse(target).index >= count:
                raise RuntimeError("CUDA error: invalid device ordinal")
            device.current = parse(target).index
        return before

    current_stream = functools.cache(Stream)
    shared = {
        "is_available": always(True),
        "device_count": always(count),
        "current_stream": lambda device=None: current_stream(
            parse("cuda" if device is None else device)
        ),
        "set_stream": nothing,
        "synchronize": lambda *_, **__: device.wait("synchronize"),
        "empty_cache": nothing,
        "reset_peak_memory_stats": nothing,
        "memory_stats": always({}),
        **{f"{m}memory_{k}": _allocated for m in ("", "max_") for k in ("allocated", "reserved")},
    }
    _set(torch, Stream=Stream, Event=Event)
    _set(torch._C, _get_accelerator=always(torch.device("cuda")))
    _set(
        torch.accelerator,
        **shared,
        current_accelerator=always(torch.device("cuda")),
        current_device_index=lambda: device.current,
        set_device_index=exchange_device,
    )
    _set(
        torch.cuda,
        **shared,
        init=nothing,
        is_initialized=always(True),
        _lazy_call=lambda call, **_: call(),
        current_device=lambda: device.current,
        set_device=exchange_device,
        _exchange_device=exchange_device,
        _maybe_exchange_device=exchange_device,
        get_device_properties=always(CARD),
        is_bf16_supported=always(True),
        mem_get_info=lambda *_: (CARD.total_memory - _allocated(), CARD.total_memory),
        Stream=Stream,
        Event=Event,
        stream=lambda stream: stream or Stream(),
        default_stream=shared["current_stream"],
        is_current_stream_capturing=always(False),
        set_sync_debug_mode=lambda mode: _set(device, sync_debug_mode=mode),
        cudart=Cudart,
        check_error=_check_error,
        default_generators=(generator,) * count,
    )
    _set(torch.cuda.nvtx, range_push=nothing, range_pop=nothing)
    _set(torch.cuda.nccl, version=always((2, 28, 0)))
    for module in (torch.cuda, torch.cuda.random):
        _set(
            module,
            get_rng_state=lambda *_, **__: device.tag(generator.get_state(), device.HOST),
            set_rng_state=lambda state, *_, **__: generator.set_state(state),
            manual_seed=generator.manual_seed,
            manual_seed_all=generator.manual_seed,
            initial_seed=generator.initial_seed,
        )

    @patch(torch.autocast, "__init__")
    def _(init, autocast, device_type, dtype=None, *args, **kwargs):
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        init(autocast, device_type, dtype, *args, **kwargs)

    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        patch(torch, name)(lambda ask, kind="cuda": ask("cpu" if kind == "cuda" else kind))

    @patch(torch.autograd, "_engine_run_backward")
    def _(backward, *args, **kwargs):
        """The device lags, but has done a step's work by the next backward pass."""
        device.catch_up()
        return backward(*args, **kwargs)
