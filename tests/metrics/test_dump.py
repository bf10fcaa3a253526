"""`scale-bema metrics dump` on other programs' event files."""

import json
import math
import os
import subprocess

import numpy as np
import pytest
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.util.tensor_util import make_tensor_proto

from scale_bema.cli.main import main
from scale_bema.metrics import MetricLogger, MetricsConfig
from scale_bema.provenance import take_snapshot
from tests.metrics.logs import curve, dump, point, points, write_events
from tests.metrics.readers import read_accumulator


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


def test_every_point_sorted_in_nemo_rls_form(logs):
    steps = range(1, 10_002)  # TensorBoard's readers keep 10,000 by default.
    write_events(logs / "a/b", points(0, reversed(steps), 0.5, "z") + points(0, [3], 2, "é"))
    write_events(logs, points(0, [10, 9], 1, "a"))
    dump(logs)
    expected = {"a": {"9": 1.0, "10": 1.0}, "z": curve((steps, 0.5)), "é": {"3": 2.0}}
    assert logs.with_suffix(".json").read_text() == json.dumps(expected, indent=2) + "\n"


def test_the_later_attempt_wins_whatever_the_files_names_and_times(logs, capsys):
    write_events(logs / "z", points(100, range(1, 7), 1), name="9")
    os.utime(write_events(logs / "a", points(200, range(4, 6), 2), name="1"), (1, 1))
    assert dump(logs) == {"loss": curve(([1, 2, 3], 1), ([4, 5], 2))}
    report = capsys.readouterr().err
    assert "2 conflict(s)" in report and "loss at step 4: 1 in" in report


def test_a_required_tag_prefix_counts_tags_of_any_kind(logs, capsys):
    image = Event(wall_time=1, step=1)
    image.summary.value.add(tag="generation_metrics/plot").image.width = 1
    write_events(logs, [image, point(2, 1, 1, "train/loss")])
    for prefix in ("generation_metrics/", "train/"):
        assert dump(logs, "--require-tag-prefix", prefix) == {"train/loss": {"1": 1}}
    output = logs / "new.json"
    flags = [f"--output_path={output}", "--require-tag-prefix=loss"]
    assert main(["metrics", "dump", str(logs), *flags]) == 1
    assert "starts with 'loss'" in capsys.readouterr().err and not output.exists()


def test_error_on_conflicts(logs, capsys):
    write_events(logs, [point(1, 1, math.nan), point(2, 2, math.inf), point(3, 3, 1)])
    write_events(logs, [point(4, 1, math.nan), point(5, 2, math.inf)], name="2")
    assert math.isnan(dump(logs, "--error-on-conflicts")["loss"]["1"])

    write_events(logs, [point(6, 3, math.nan)], name="3")
    output = logs / "new.json"
    assert (
        main(["metrics", "dump", str(logs), f"--output_path={output}", "--error-on-conflicts"]) == 1
    )
    assert "error: 1 conflict(s)" in capsys.readouterr().err and not output.exists()


def test_a_file_cut_off_at_any_byte(logs, capsys):
    whole = write_events(logs, points(1, [1, 2], 1)).stat().st_size
    path = write_events(logs, points(1, [1, 2, 3], 1))
    for size in range(path.stat().st_size - 1, whole, -1):
        os.truncate(path, size)
        assert dump(logs) == {"loss": {"1": 1, "2": 1}}
        assert f"is cut off at byte {whole}" in capsys.readouterr().err


def test_a_flipped_byte_never_gives_a_wrong_value(logs, capsys):
    start = write_events(logs, points(1, [1], 1)).stat().st_size
    end = write_events(logs, points(1, [1, 2], 1)).stat().st_size
    path = write_events(logs, points(1, [1, 2, 3], 1))
    good = path.read_bytes()
    for index in range(start, end):
        path.write_bytes(good[:index] + bytes([good[index] ^ 0x41]) + good[index + 1 :])
        in_header = index < start + 12
        assert dump(logs) == {"loss": {"1": 1} if in_header else {"1": 1, "3": 1}}
        assert f"warning: {path}" in capsys.readouterr().err


def test_scalars_stored_as_tensors(logs):
    def event(tag, tensor, plugin="", step=1):
        result = Event(wall_time=1, step=step)
        entry = result.summary.value.add(tag=tag, tensor=tensor)
        entry.metadata.plugin_data.plugin_name = plugin
        return result

    packed = TensorProto(dtype=types_pb2.DT_FLOAT, tensor_content=np.float32(0.25).tobytes())
    events = [
        event("packed", packed, "scalars"),
        event("packed", packed, step=2),
        event("double", make_tensor_proto(np.float64(0.1)), "scalars"),
        event("int", make_tensor_proto(np.array([7])), "scalars"),
        event("half", TensorProto(dtype=types_pb2.DT_HALF, half_val=[0x3E00])),
        event("bf16", TensorProto(dtype=types_pb2.DT_BFLOAT16, half_val=[0x3FC0]), "scalars"),
        event("hparams", packed, "hparams"),
        event("hparams", packed, step=2),
        event("text", make_tensor_proto("1.5")),
        event("vector", make_tensor_proto([1.0, 2.0])),
        event("empty", TensorProto()),
    ]
    write_events(logs, events)
    assert dump(logs) == {
        "bf16": {"1": 1.5},
        "double": {"1": 0.1},
        "half": {"1": 1.5},
        "int": {"1": 7},
        "packed": {"1": 0.25, "2": 0.25},
    }


def test_a_clean_tensorboard_folder(logs, tmp_path):
    write_events(logs, points(100, [1, 2, 3], 1) + points(103, [1], 5, "eval"))
    write_events(logs, points(200, [2, 3, 4], 2), name="2")
    dump(logs, "--tensorboard_dir", str(tmp_path / "clean"))
    expected = {"loss": [(1, 1), (2, 2), (3, 2), (4, 2)], "eval": [(1, 5)]}
    assert read_accumulator(tmp_path / "clean") == expected


def test_links_are_followed_and_each_file_is_read_once(logs, tmp_path, capsys):
    write_events(tmp_path / "elsewhere", points(1, [1], 1))
    logs.mkdir()
    for name, target in {"a": "../elsewhere", "latest": "a", "loop": ".", "self": "self"}.items():
        (logs / name).symlink_to(target)
    assert dump(logs) == {"loss": {"1": 1}}
    assert "from 1 file(s)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "does not exist"),
        (["empty"], "no TensorBoard event file"),
        (["logs", "--output_path", "empty"], "cannot be written"),
        (["logs", "--output_path", "logs/events.out.tfevents.1"], "names the logs"),
        (["logs", "--tensorboard_dir", "logs/clean"], "is inside"),
        (["empty", "--tensorboard_dir", "logs"], "already holds"),
    ],
)
def test_mistakes(logs, tmp_path, monkeypatch, capsys, arguments, message):
    write_events(logs, points(1, [1], 1))
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    assert main(["metrics", "dump", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["metrics.jsonl", "attempts.jsonl"])
def test_a_runs_own_records_are_never_overwritten(logs, capsys, name):
    write_events(logs, points(1, [1], 1))
    (logs / name).write_text("kept")
    assert main(["metrics", "dump", str(logs), "--output_path", str(logs / name)]) == 2
    assert "end it in .json" in capsys.readouterr().err
    assert (logs / name).read_text() == "kept"


@pytest.mark.parametrize("tensorboard", [True, False])
def test_a_run_gives_its_own_curve_and_not_one_in_its_code_snapshot(tensorboard, tmp_path):
    project, run = tmp_path / "project", tmp_path / "run"
    write_events(project / "samples", points(1, range(1, 9), 9.0))
    subprocess.run("git init -q && git add .", shell=True, cwd=project, check=True)
    take_snapshot(run / "code", source=project)
    assert [*run.rglob("*tfevents*")]
    with MetricLogger(run, MetricsConfig(tensorboard=tensorboard), resume_step=0) as logger:
        for step in (1, 2):
            logger.log(step, {"loss": 0.5})
    assert dump(run) == dump(run / "metrics.jsonl") == {"loss": curve((range(1, 3), 0.5))}


def test_a_damaged_line_of_metrics_jsonl_is_not_skipped(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 9\n{"step": 2, "loss": 1}\n')
    assert main(["metrics", "dump", str(tmp_path)]) == 2
    assert "Line 1 of" in capsys.readouterr().err
