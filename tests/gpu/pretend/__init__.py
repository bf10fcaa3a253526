"""A pretend GPU: torch reports CUDA, and the real CUDA branches run on CPU memory.

    python -m tests.gpu.pretend --gpus 2 COMMAND...

Each tensor carries a tag that says where it would be. What CUDA or NCCL would refuse raises, and
`torch.cuda.set_sync_debug_mode` reports the waits for the device. It knows nothing of speed, nor of
the order between streams.
"""


def install(count):
    """Patch torch for good. Call it before anything else has imported from torch."""
    from tests.gpu.pretend import libraries, nccl, operators, runtime, tensors

    runtime.install(count)
    tensors.install()
    nccl.install()
    libraries.install()
    operators.install()
