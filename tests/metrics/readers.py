"""Reads each sink's real files with none of our code. All give `{tag: [(step, value), ...]}`."""

import json
import struct
import subprocess
import time
from collections import defaultdict

from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator


def read_jsonl(folder):
    curves = defaultdict(list)
    for line in (folder / "metrics.jsonl").read_text().splitlines():
        row = json.loads(line)
        for tag in row.keys() - {"step", "attempt", "wall_time"}:
            curves[tag].append((row["step"], row[tag]))
    return curves


def read_accumulator(folder, accumulator=None):
    accumulator = accumulator or event_accumulator.EventAccumulator(str(folder))
    tags = accumulator.Reload().Tags()["scalars"]
    curves = {tag: [(e.step, e.value) for e in accumulator.Scalars(tag)] for tag in tags}
    return {tag: points for tag, points in curves.items() if points}


def read_plugin_accumulator(folder, accumulator=None):
    accumulator = accumulator or plugin_event_accumulator.EventAccumulator(str(folder))
    return {
        tag: [(e.step, e.tensor_proto.float_val[0]) for e in accumulator.Tensors(tag)]
        for tag in accumulator.Reload().Tags()["tensors"]
    }


def read_data_server(folder, scratch):
    """The Rust server behind TensorBoard's pages, started here on the loopback interface."""
    import grpc
    import tensorboard_data_server
    from tensorboard import context
    from tensorboard.data import grpc_provider

    port_file = scratch / "port"
    options = [f"--logdir={folder}", "--host=127.0.0.1", "--port=0", f"--port-file={port_file}"]
    command = [tensorboard_data_server.server_binary(), "--die-after-stdin", *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL):
        _wait_for(lambda: port_file.exists() and port_file.read_text().endswith("\n"))
        address = f"127.0.0.1:{port_file.read_text().strip()}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            provider = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))
            query = {"experiment_id": "", "plugin_name": "scalars", "downsample": 1000}
            runs = _wait_for(lambda: provider.read_scalars(context.RequestContext(), **query))
    return {tag: [(p.step, p.value) for p in points] for tag, points in runs["."].items()}


def wandb_records(run_folder):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, with records split over them."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = run_folder.glob("*.wandb")
    data, position, pieces, records = path.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if (room := -position % 32768) < 7 and room:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            records.append(Record.FromString(pieces))
            pieces = b""
    return records


def read_wandb(records):
    curves = defaultdict(list)
    for record in records:
        row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
        for tag in row:
            if not tag.startswith("_"):
                curves[tag].append((row["_step"], row[tag]))
    return curves


def _wait_for(result):
    deadline = time.monotonic() + 30
    while not (value := result()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value
