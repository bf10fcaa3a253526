"""NCCL groups that are gloo groups underneath, and refuse what NCCL would."""

import weakref

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.gpu.pretend import device
from tests.gpu.pretend.device import HOST, patch

_only_nccl = weakref.WeakSet()
_devices = set()
"""The GPUs that this process has made collectives on."""


def check(func, args, tensors):
    boxed = [arg for arg in args if isinstance(arg, torch.ScriptObject)]
    groups = [dist.ProcessGroup.unbox(boxed[0])] if boxed and func.namespace == "c10d" else []
    groups += [
        group for group in _only_nccl if isinstance(args[-1], str) and group.group_name == args[-1]
    ]
    if not groups or groups[0] not in _only_nccl:
        return
    places = {device.tag_of(tensor) for tensor in tensors} - {device.EITHER}
    if HOST in places:
        raise RuntimeError(f"No backend type associated with device type cpu, in NCCL's {func}.")
    _devices.update(places)
    if len(_devices) > 1:
        raise RuntimeError(f"NCCL's {func} got {places}, in a rank that has used another GPU.")


def install():
    dist.is_nccl_available = lambda: True
    c10d.default_pg_nccl_timeout = dist.default_pg_timeout
    device_types = dist.ProcessGroup._device_types
    dist.ProcessGroup._device_types = property(
        lambda group: [torch.device("cuda")] if group in _only_nccl else device_types.fget(group)
    )

    @patch(c10d, "_new_process_group_helper")
    def _(create, size, rank, ranks, backend, *args, backend_options=None, device_id=None, **more):
        group, store = create(size, rank, ranks, dist.Backend("gloo"), *args, **more)
        if isinstance(group, dist.ProcessGroup):
            config = c10d.BackendConfig(backend)
            c10d._world.pg_map[group] = backend, store
            c10d._world.pg_backend_config[group] = str(config)
            if "cpu" not in config.get_device_backend_map():
                _only_nccl.add(group)
        return group, store

    @patch(dist.ProcessGroup, "barrier")
    def _(barrier, group, opts):
        if group in _only_nccl:
            device.wait("barrier")
        opts.device, opts.device_ids = HOST, []
        return barrier(group, opts)

    @patch(dist.Work, "wait")
    def _(wait, *args, **kwargs):  # gloo finishes some collectives here, from buffers of its own
        with device.unchecked():
            return wait(*args, **kwargs)
