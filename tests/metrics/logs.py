"""Event files as other programs write them, made with TensorBoard's own record writer."""

import json

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from scale_bema.cli.main import main


def point(time, step, value, tag="loss"):
    entry = Summary.Value(tag=tag, simple_value=value)
    return Event(wall_time=time, step=step, summary=Summary(value=[entry]))


def points(start_time, steps, value, tag="loss"):
    return [point(start_time + index, step, value, tag) for index, step in enumerate(steps)]


def restart(time, step):
    return Event(wall_time=time, step=step, session_log=SessionLog(status=SessionLog.START))


def write_events(folder, events, name="1"):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"events.out.tfevents.{name}"
    with path.open("wb") as file:
        for event in (Event(file_version="brain.Event:2"), *events):
            RecordWriter(file).write(event.SerializeToString())
    return path


def dump(folder, *options):
    output = folder.with_name(f"{folder.name}.json")
    assert main(["metrics", "dump", str(folder), "--output_path", str(output), *options]) == 0
    return json.loads(output.read_text())


def curve(*parts):
    """`curve((range(1, 3), 0.5))` is `{"1": 0.5, "2": 0.5}`."""
    return {str(step): value for steps, value in parts for step in steps}
