"""Libraries that reach a GPU without torch's operators."""

from importlib.util import find_spec

import torch

from tests.gpu.pretend import device


def install():
    if find_spec("triton"):
        from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

        device.patch(GridExecutor, "__call__")(_interpret)
        device.patch(InterpreterBuilder, "cast_impl")(_cast)


def _cast(cast, builder, source, dtype):
    """The interpreter truncates to bf16, where a GPU rounds to nearest."""
    result = cast(builder, source, dtype)
    if source.dtype.scalar.is_fp32() and dtype.scalar.is_bf16():
        result.data = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16).numpy()
    return result


def _interpret(launch, executor, *args, **kwargs):
    """Triton launches on the current device, and takes no pointer to any other memory."""
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
    if (places := {tensor.device for tensor in tensors}) != {device.parse("cuda")}:
        raise ValueError(f"A Triton kernel on cuda:{device.current} got pointers to {places}.")
    try:
        with device.unchecked():
            for tensor in tensors:
                device.tag(tensor, device.HOST)
            return launch(executor, *args, **kwargs)
    finally:
        for tensor in tensors:
            device.tag(tensor, *places)
