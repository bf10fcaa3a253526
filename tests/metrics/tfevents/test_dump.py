"""`scale-bema metrics dump` on other programs' event files."""

import json
import math
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.util.tensor_util import make_tensor_proto

from scale_bema.cli.main import main
from scale_bema.metrics.tfevents import dump as writers
from tests.metrics.logs import curve, dump, point, points, restart, write_events
from tests.metrics.readers import read_accumulator


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


def test_every_point_sorted_in_nemo_rls_form(logs, monkeypatch):
    monkeypatch.setattr(writers, "_POINTS_PER_WRITE", 7000)
    steps = range(1, 10_002)  # TensorBoard's readers keep 10,000 by default.
    write_events(logs / "a/b", points(0, reversed(steps), 0.5, "z") + points(0, [3], 2, "é"))
    write_events(logs, points(0, [10, 9], 1, "a"))
    dump(logs)
    expected = {"a": {"9": 1.0, "10": 1.0}, "z": curve((steps, 0.5)), "é": {"3": 2.0}}
    assert logs.with_suffix(".json").read_text() == json.dumps(expected, indent=2) + "\n"


def test_the_later_attempt_wins_whatever_the_files_names_and_times(logs, capsys):
    write_events(logs / "z", points(100, range(1, 7), 1), name="9")
    os.utime(write_events(logs / "a", points(200, range(4, 6), 2), name="1"), (1, 1))
    assert dump(logs) == {"loss": curve(([1, 2, 3], 1), ([4, 5], 2), ([6], 1))}
    report = capsys.readouterr().err
    assert "2 conflict(s)" in report and "loss at step 4: 1 in" in report
    assert "different runs" not in report


@pytest.mark.parametrize("second", ["first", "second"])
def test_a_restart_marker_drops_the_abandoned_points(logs, second, capsys):
    write_events(logs / "first", points(100, range(1, 7), 1) + points(106, [5], 1, "eval"))
    write_events(logs / second, [restart(200, 4), point(201, 4, 2)], name="2")
    assert dump(logs, "--error-on-conflicts") == {"loss": curve(([1, 2, 3], 1), ([4], 2))}
    assert "4 abandoned" in capsys.readouterr().err


def test_a_marker_does_not_reach_into_another_jobs_folder(logs, capsys):
    write_events(logs / "train", points(100, [1, 2], 1))
    write_events(logs / "eval", [restart(200, 0), point(201, 2, 3, "accuracy")])
    assert dump(logs) == {"accuracy": {"2": 3}, "loss": {"1": 1, "2": 1}}
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("start_time", "steps", "why"),
    [(200, range(1, 4), "starts over"), (102, range(11, 14), "at the same time")],
)
def test_different_runs_are_not_blended_silently(logs, capsys, start_time, steps, why):
    write_events(logs / "lr1", [restart(99, 0), *points(100, range(1, 6), 1)])
    write_events(logs / "lr2", [restart(start_time, 0), *points(start_time, steps, 2)])
    assert dump(logs)["loss"]["5"] == 1
    report = capsys.readouterr().err
    assert all(part in report for part in ("lr1 and", "lr2 look like different runs", why))


def test_a_tag_that_starts_over_at_each_launch_does_not_make_a_new_run(logs, capsys):
    write_events(logs / "1", [point(99, 0, 1, "setup"), *points(100, [1, 2, 3], 1)])
    write_events(logs / "2", [point(199, 0, 1, "setup"), *points(200, [4, 5, 6], 1)])
    assert len(dump(logs)["loss"]) == 6
    assert "warning" not in capsys.readouterr().err


def job(start_time, steps, value, *tags):
    return [point(start_time + n, step, value, tag) for n, step in enumerate(steps) for tag in tags]


@pytest.mark.parametrize("evaluator_folder", [".", "eval"])
def test_jobs_that_share_a_folder_restart_alone(logs, evaluator_folder):
    write_events(logs, job(100, range(1, 7), 1, "loss", "lr") + points(106, [5], 1, "norm"))
    write_events(logs / evaluator_folder, job(103, [2, 4, 6], 1, "accuracy"), name="2")
    write_events(logs, [restart(200, 4), *job(201, [4, 5], 2, "loss", "lr")], name="3")
    losses = curve(([1, 2, 3], 1), ([4, 5], 2))
    assert dump(logs) == {"loss": losses, "lr": losses, "accuracy": curve(([2, 4, 6], 1))}
    write_events(logs / evaluator_folder, [restart(300, 3), point(301, 4, 2, "accuracy")], name="4")
    assert dump(logs) == {"loss": losses, "lr": losses, "accuracy": {"2": 1, "4": 2}}


def test_one_shared_tag_does_not_make_two_jobs_one(logs):
    write_events(logs, job(100, [1, 2, 3], 1, "loss", "epoch"))
    write_events(logs, [restart(200, 2), *job(201, [2], 1, "accuracy", "epoch")], name="2")
    assert dump(logs)["loss"] == curve(([1, 2, 3], 1))


@pytest.mark.parametrize("second", ["first", "second"])
def test_a_restart_that_has_logged_nothing_yet(logs, second):
    write_events(logs / "first", points(100, range(1, 7), 1))
    write_events(logs / second, [restart(200, 4)], name="2")
    assert dump(logs) == {"loss": curve(([1, 2, 3], 1))}


def test_a_restart_without_points_among_two_jobs(logs, capsys):
    write_events(logs, points(100, range(1, 7), 1))
    evaluator = write_events(logs, points(100, [5], 1, "accuracy"), name="2")
    write_events(logs, [restart(200, 4)], name="3")
    assert len(dump(logs)["loss"]) == 6 and "which job" in capsys.readouterr().err
    evaluator.rename(f"{evaluator}.evaluator")
    assert dump(logs) == {"loss": curve(([1, 2, 3], 1)), "accuracy": {"5": 1}}


@pytest.mark.parametrize("second", ["first", "second"])
def test_the_replaced_job_logs_on_after_the_restart(logs, second):
    write_events(logs / "first", points(100, range(1, 9), 1))
    write_events(logs / second, [restart(103.5, 4), point(104, 4, 2), point(200, 5, 2)], name="2")
    assert dump(logs, "--error-on-conflicts") == {"loss": curve(([1, 2, 3], 1), ([4, 5], 2))}


@pytest.mark.parametrize("second", ["first", "second"])
def test_a_restart_without_a_marker(logs, second, capsys):
    def monitor(time):  # Its steps are seconds since the launch.
        return points(time, [0, 1], 1, "gpu")

    evaluations = points(110, [3, 6], 1, "eval")
    write_events(logs / "first", monitor(98) + points(100, range(1, 9), 1) + evaluations)
    write_events(logs / second, monitor(198) + points(200, [4, 5, 6], 2), name="2")
    found = dump(logs)
    assert found["loss"] == curve(([1, 2, 3], 1), ([4, 5, 6], 2), ([7, 8], 1))
    assert found["eval"] == {"3": 1}
    assert "without a restart marker" in capsys.readouterr().err


@pytest.mark.parametrize(
    "later",
    [
        pytest.param(points(200, [2], 1), id="one checkpoint evaluated again"),
        pytest.param(points(200, [2, 4], 1), id="two checkpoints evaluated again"),
        pytest.param(points(200, [1, 3], 1), id="earlier checkpoints evaluated later"),
        pytest.param(points(102, [2, 4], 1), id="another rank"),
        pytest.param(points(200, range(9), 1, "gpu"), id="only a monitor started"),
    ],
)
def test_what_is_no_restart(logs, later):
    write_events(logs, points(90, range(9), 1, "gpu") + points(100, [2, 4, 6, 8], 1))
    write_events(logs, later, name="2")
    assert dump(logs)["loss"].keys() >= {"2", "4", "6", "8"}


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


EVENTS = st.tuples(
    st.sampled_from("abc"),
    st.sampled_from([False, False, False, True]),
    st.integers(0, 4),
    st.sampled_from([1.0, 2.0, math.nan]),
)


@pytest.mark.slow
@settings(max_examples=100)
@given(st.lists(EVENTS, min_size=1, max_size=25))
def test_interleaved_jobs_equal_a_replay_of_each_in_order(history):
    """Each launch of a job writes a new file. A job logs its two tags together."""
    seen, files, launches = {}, {}, {}
    for time, (name, restarts, step, value) in enumerate(history):
        if restarts or name not in launches:
            launches[name] = files[str(time)] = [restart(time, step)]
            seen = {key: v for key, v in seen.items() if key[0][0] != name or key[1] < step}
        for tag in (f"{name}/x", f"{name}/y"):
            launches[name].append(point(time, step, value, tag))
            seen.setdefault((tag, step), []).append(str(value))
    with tempfile.TemporaryDirectory() as name:
        logs = Path(name) / "logs"
        for file, events in files.items():
            write_events(logs, events, name=file)
        found = {(t, int(s)): str(v) for t, steps in dump(logs).items() for s, v in steps.items()}
        status = main(["metrics", "dump", str(logs), "--error-on-conflicts"])
    assert found == {key: values[-1] for key, values in seen.items()}
    assert status == any(len(set(values)) > 1 for values in seen.values())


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


@pytest.mark.slow
def test_pytorchs_own_writer(logs):
    from torch.utils.tensorboard import SummaryWriter

    for value, steps in ((1, range(1, 6)), (2, range(3, 5))):
        with SummaryWriter(logs, purge_step=steps[0], filename_suffix=f".{value}") as writer:
            for step in steps:
                writer.add_scalar("old", value, step)
                writer.add_scalar("new", value, step, new_style=True)
                writer.add_text("sample", "hello", step)
                writer.add_histogram("weights", np.arange(1000), step)
    expected = curve(([1, 2], 1), ([3, 4], 2))
    assert dump(logs) == {"new": expected, "old": expected}


def test_a_clean_tensorboard_folder(logs, tmp_path):
    write_events(logs, points(100, [1, 2, 3], 1) + points(103, [2], 5, "eval"))
    write_events(logs, points(200, [2, 3, 4], 2), name="2")
    dump(logs, "--tensorboard_dir", str(tmp_path / "clean"))
    expected = {"loss": [(1, 1), (2, 2), (3, 2), (4, 2)], "eval": [(2, 5)]}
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
