"""After any resumes, each sink's own reader finds one value for each tag and step."""

import json
import math
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from scale_bema.errors import InputError
from scale_bema.metrics import MetricLogger, MetricsConfig, read_attempts
from tests import SAMPLES
from tests.metrics import readers
from tests.metrics.logs import dump

QUIET = MetricsConfig(console_every=0)


def attempt(folder, resume_step, last_step, value, config=QUIET):
    with MetricLogger(folder, config, resume_step=resume_step) as metrics:
        for step in range(resume_step + 1, last_step + 1):
            metrics.log(step, {"loss": value})


def assert_every_sink_shows(folder, expected):
    assert readers.read_jsonl(folder) == expected
    assert readers.read_accumulator(folder / "tensorboard") == expected
    assert readers.read_plugin_accumulator(folder / "tensorboard") == expected
    dumped = dump(folder, "--error-on-conflicts")
    assert {t: [(int(s), v) for s, v in steps.items()] for t, steps in dumped.items()} == expected


@pytest.mark.parametrize("seed", range(12))
def test_any_history_of_resumes_rollbacks_and_late_scores(tmp_path, seed):
    rng, folder = random.Random(seed), tmp_path / "run"
    truth, ever_logged, step = {}, set(), 0  # The oracle: what each step of the kept run logged.
    metrics = MetricLogger(folder, QUIET)

    def log(step, **values):
        metrics.log(step, values)
        truth.update({(tag, step): value for tag, value in values.items()})
        ever_logged.update((tag, step, value) for tag, value in values.items())

    for value in range(1, 12, 2):
        way = rng.choice(["resume_step", "opened", "same process"])
        step = rng.randint(0, step)
        truth = {key: old for key, old in truth.items() if key[1] <= step}
        if way != "same process":
            metrics.close()
            metrics = MetricLogger(folder, QUIET, resume_step=step if way != "opened" else None)
        for _ in range(rng.randint(4, 9)):
            step += 1
            log(step, loss=value)
            log(step, lr=value)
            if step % 3 == 0:
                log(step, score=value)
        if rng.random() < 0.5:  # As an evaluation script would.
            metrics.close()
            metrics = MetricLogger(folder, QUIET)
        for late in rng.sample(range(1, step + 1), rng.randint(0, 3)):
            log(late, score=value + 1)
    metrics.close()

    expected = {}
    for (tag, step), value in sorted(truth.items()):
        expected.setdefault(tag, []).append((step, value))
    assert_every_sink_shows(folder, expected)
    text = "".join(path.read_text() for path in folder.rglob("*.jsonl"))
    rows = [json.loads(line) for line in text.splitlines()]
    stored = {(t, row["step"], row[t]) for row in rows for t in expected if t in row}
    assert stored == ever_logged
    made = [step for attempt in read_attempts(folder) for step in attempt.steps]
    assert made == [step for step, _ in expected["loss"]]


@pytest.mark.slow
def test_the_server_behind_tensorboards_pages_shows_no_abandoned_point(tmp_path):
    with MetricLogger(tmp_path / "run", QUIET) as metrics:
        for step in range(1, 6):
            metrics.log(step, {"loss": 1} | ({"eval": 1} if step == 4 else {}))
    attempt(tmp_path / "run", 2, 3, value=2)
    with MetricLogger(tmp_path / "run", QUIET) as metrics:
        metrics.log(1, {"loss": 3})  # In a later file, it would hide steps 2 and 3.
    shown = readers.read_data_server(tmp_path / "run/tensorboard", tmp_path)
    assert shown == {"loss": [(1, 3), (2, 1), (3, 2)]}


@pytest.mark.parametrize(
    ("module", "read"),
    [
        (event_accumulator, readers.read_accumulator),
        (plugin_event_accumulator, readers.read_plugin_accumulator),
    ],
)
def test_a_reader_that_has_already_loaded_the_abandoned_points(tmp_path, module, read):
    attempt(tmp_path, 0, 5, value=1)
    live = module.EventAccumulator(str(tmp_path / "tensorboard"))
    assert len(read(tmp_path, live)["loss"]) == 5
    attempt(tmp_path, 2, 3, value=2)
    assert read(tmp_path, live) == {"loss": [(1, 1), (2, 1), (3, 2)]}


def test_a_tags_latest_value_for_a_step_counts(tmp_path):
    folder = tmp_path / "run"
    with MetricLogger(folder, QUIET) as metrics:
        metrics.log(1, {"loss": 9})
        metrics.log(1, {"loss": 1, "early": 2})
    with MetricLogger(folder, QUIET, resume_step=1) as metrics:
        metrics.log(1, {"early": 2, "final": 3})
        assert len((folder / "metrics.jsonl").read_text().splitlines()) == 1
    assert_every_sink_shows(folder, {"loss": [(1, 1)], "early": [(1, 2)], "final": [(1, 3)]})


def test_scoring_many_checkpoints_again_leaves_the_training_curve(tmp_path):
    folder, scores = tmp_path / "run", ["a", "b", "c", "d"]
    with MetricLogger(folder, QUIET) as metrics:
        for step in range(1, 37):
            metrics.log(step, {"loss": 1} | dict.fromkeys(scores if step % 3 == 0 else [], 1))
    with MetricLogger(folder, QUIET) as metrics:
        for step in range(3, 34, 3):
            metrics.log(step, dict.fromkeys(scores, 2))
    expected = {tag: [(step, 2) for step in range(3, 34, 3)] for tag in scores}
    assert_every_sink_shows(folder, expected | {"loss": [(step, 1) for step in range(1, 37)]})


def test_scoring_two_epochs_again_replaces_only_those_values(tmp_path):
    folder, epochs = tmp_path / "run", range(1, 21)
    with MetricLogger(folder, QUIET) as metrics:
        for step in epochs:
            metrics.log(step, {"loss": 1, "val/loss": 1, "val/acc": 1})
    with MetricLogger(folder, QUIET) as metrics:
        for step in (5, 6):
            metrics.log(step, {"val/loss": 2, "val/acc": 2})
    old, new = [(n, 1) for n in epochs], [(n, 2 if n in (5, 6) else 1) for n in epochs]
    assert_every_sink_shows(folder, {"loss": old, "val/loss": new, "val/acc": new})


@pytest.mark.parametrize("steps", [range(65, 96, 10), range(70, 180, 30), range(61, 84, 3)])
def test_a_rollback_onto_other_steps_and_a_script_that_might_be_one(tmp_path, steps):
    old, new = [(step, 1) for step in range(10, 201, 10)], [(step, 2) for step in [*steps, 181]]
    with MetricLogger(folder := tmp_path / "run", QUIET) as metrics:
        for step, loss in old + new:
            metrics.log(step, {"loss": loss})
    assert_every_sink_shows(folder, {"loss": old[:6] + new})
    with pytest.raises(InputError, match="resume_step"), MetricLogger(folder, QUIET) as metrics:
        for step in (5, 25, 45, 55):
            metrics.log(step, {"loss": 3})
    assert set(readers.read_jsonl(folder)["loss"]) >= {*old[:6], *new}


def test_a_second_logger_while_the_first_is_open(tmp_path):
    folder = tmp_path / "run"
    script = "import sys, scale_bema.metrics as m; m.MetricLogger(sys.argv[1], resume_step=0)"
    with MetricLogger(folder, QUIET) as metrics:
        for step in (1, 2):
            metrics.log(step, {"loss": 1})
        with MetricLogger(folder, QUIET) as evaluator:
            evaluator.log(1, {"score": 2})
        other = subprocess.run([sys.executable, "-c", script, folder], capture_output=True)
        assert b"Another job" in other.stderr
        metrics.log(3, {"loss": 1})
    assert_every_sink_shows(folder, {"loss": [(1, 1), (2, 1), (3, 1)], "score": [(1, 2)]})


@pytest.mark.parametrize("sample", ["run-v1/run", "metrics-v2"])
def test_opening_an_earlier_releases_run_loses_nothing(tmp_path, sample):
    folder = tmp_path / "run"
    shutil.copytree(SAMPLES / sample, folder, ignore=shutil.ignore_patterns("checkpoints"))
    before = {tag: sorted(points) for tag, points in readers.read_jsonl(folder).items()}
    with MetricLogger(folder, QUIET) as metrics:
        metrics.log(2, {"score": 1})
    assert readers.read_jsonl(folder) == before | {"score": [(2, 1)]}
    assert not (folder / "abandoned").exists()


def test_a_resume_keeps_the_late_values_of_the_steps_that_it_keeps(tmp_path):
    """The sample of version 2 was killed at step 6, after late evaluations of steps 2 and 5."""
    folder = shutil.copytree(SAMPLES / "metrics-v2", tmp_path / "run")
    assert read_attempts(folder)[0].steps == range(1, 7)
    attempt(folder, 3, 4, value=2)
    assert_every_sink_shows(
        folder,
        {"train/loss": [(1, 1), (2, 1), (3, 1)], "loss": [(4, 2)], "eval/live/loss": [(2, 2)]},
    )
    abandoned = (folder / "abandoned/before-attempt-2.jsonl").read_text().splitlines()
    assert [json.loads(line).get("eval/live/loss") for line in abandoned] == [None, 5, None]


@pytest.mark.parametrize("ending", [b"", b"\r\n", b"\n\n"])
def test_a_log_that_an_editor_saved(tmp_path, ending):
    attempt(tmp_path, 0, 1, value=1)
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(path.read_bytes().rstrip() + ending)
    with MetricLogger(tmp_path, QUIET, resume_step=1) as metrics:
        metrics.log(1, {"eval": 2})
    assert readers.read_jsonl(tmp_path) == {"loss": [(1, 1)], "eval": [(1, 2)]}


def test_a_start_from_scratch_sets_the_old_lines_aside(tmp_path):
    folder = tmp_path / "run"
    for value in (1, 2):
        with MetricLogger(folder, QUIET, resume_step=0) as metrics:
            metrics.log(0, {f"tag{value}": value})
    assert_every_sink_shows(folder, {"tag2": [(0, 2)]})
    assert json.loads((folder / "abandoned/before-attempt-2.jsonl").read_text())["tag1"] == 1


KILLED = """
import os, signal, sys
from scale_bema.metrics import MetricLogger
metrics = MetricLogger(sys.argv[1])
for step in range(1, 6):
    metrics.log(step, {"loss": 1})
    if step == 3:
        metrics.flush()
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_resume_after_a_kill_in_the_middle_of_a_write(tmp_path):
    folder = tmp_path / "run"
    assert subprocess.run([sys.executable, "-c", KILLED, folder]).returncode == -signal.SIGKILL
    for path in (*folder.glob("*.jsonl"), *folder.glob("tensorboard/*")):
        with path.open("ab") as file:
            file.write(b'{"step": 6, "lo')
    attempt(folder, 3, 4, value=2)
    assert_every_sink_shows(folder, {"loss": [(1, 1), (2, 1), (3, 1), (4, 2)]})
    assert [a.steps for a in read_attempts(folder)] == [range(1, 4), range(4, 5)]


def test_resume_on_a_node_whose_clock_is_behind(tmp_path, monkeypatch):
    attempt(tmp_path / "run", 0, 3, value=1)
    earlier = time.time() - 3600
    monkeypatch.setattr(time, "time", lambda: earlier)
    attempt(tmp_path / "run", 1, 2, value=2)
    assert_every_sink_shows(tmp_path / "run", {"loss": [(1, 1), (2, 2)]})


def test_an_attempt_without_tensorboard_still_cuts_its_files(tmp_path):
    attempt(tmp_path, 0, 3, value=1)
    attempt(tmp_path, 1, 5, value=2, config=MetricsConfig(console_every=0, tensorboard=False))
    assert readers.read_accumulator(tmp_path / "tensorboard") == {"loss": [(1, 1)]}


def test_other_ranks_write_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    attempt(tmp_path / "run", 0, 3, value=1, config=MetricsConfig(wandb_project="p"))
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().out


def test_console_lines(tmp_path):
    lines = []
    with MetricLogger(tmp_path, MetricsConfig(console_every=4), echo=lines.append) as metrics:
        for step in range(1, 7):
            more = {"eval/a\x1b[2J": 123456.7} if step == 6 else {}
            metrics.log(step, {"train/loss": 1 / step} | more)
    assert lines == [
        "step 1 | loss 1",
        "step 4 | loss 0.25",
        r"step 6 | loss 0.1667 | eval/a\x1b[2J 123,457",
    ]


def test_the_trainers_step_fits_one_console_line_and_more_tags_go_on_in_the_next(tmp_path):
    step = {"train/loss": 1.23456, "train/lr": 9.0451e-5, "train/grad_norm": 0.87654}
    step |= {"perf/tokens_per_second": 1234567.8, "perf/peak_memory_gib": 71.26, "perf/mfu": 0.412}
    step |= {"bema/seconds": 0.001, "bema/alpha": 0.4, "bema/beta": 0.1}
    losses = {f"eval/{name}/bema/loss": 1.5 for name in ("one", "two", "three", "four")}
    lines = []
    with MetricLogger(tmp_path, echo=lines.append) as metrics:
        metrics.log(10000, step)
        metrics.log(10000, losses)
    assert lines == [
        "step 10000 | loss 1.235 | lr 9.045e-05 | grad_norm 0.8765 | 1,234,568 tok/s | 71.3 GiB"
        " | MFU 41%",
        "step 10000 | eval/one/bema/loss 1.5 | eval/two/bema/loss 1.5 | eval/three/bema/loss 1.5",
        "step 10000 | eval/four/bema/loss 1.5",
    ]
    assert readers.read_jsonl(tmp_path).keys() == {*step, *losses}


def test_odd_values_are_left_out_and_the_rest_is_logged(tmp_path, caplog):
    with MetricLogger(tmp_path, QUIET) as metrics:
        metrics.log(2, {"nan": math.nan, "big": 1e300, "mfu": None, "text": "a", "step": 7})
        with pytest.raises(InputError, match="whole number"):
            metrics.log(2.5, {})
    expected = {"nan": [(2, math.nan)], "big": [(2, 1e300)]}
    assert sorted(map(str, readers.read_jsonl(tmp_path).items())) == sorted(
        map(str, expected.items())
    )
    assert readers.read_accumulator(tmp_path / "tensorboard")["big"] == [(2, math.inf)]
    assert all(word in caplog.text for word in ("'text'", "'step'"))


def test_failing_sinks_leave_the_others_alone(tmp_path, caplog):
    def broken_echo(line):
        raise BrokenPipeError

    (tmp_path / "tensorboard").write_text("not a folder")
    with MetricLogger(tmp_path, MetricsConfig(console_every=1), echo=broken_echo) as metrics:
        for step in (1, 2):
            metrics.log(step, {"loss": step})
    assert readers.read_jsonl(tmp_path) == {"loss": [(1, 1), (2, 2)]}
    assert caplog.text.count("TensorBoard failed") == caplog.text.count("console failed") == 1


def test_a_folder_that_cannot_be_made(tmp_path, capsys, caplog):
    (tmp_path / "file").touch()
    attempt(tmp_path / "file/run", 0, 1, value=1, config=MetricsConfig())
    assert capsys.readouterr().out == "step 1 | loss 1\n"
    assert "metrics.jsonl failed" in caplog.text


FULL_DISK = """
import resource, sys
from scale_bema.metrics import MetricLogger
normal = resource.getrlimit(resource.RLIMIT_FSIZE)
with MetricLogger(sys.argv[1]) as metrics:
    for step in range(1, 21):
        resource.setrlimit(resource.RLIMIT_FSIZE, (333, normal[1]) if step < 15 else normal)
        metrics.log(step, {"a": step})
        metrics.log(step, {"b": step})
        metrics.flush()
"""


@pytest.mark.slow
def test_nothing_is_lost_to_a_disk_that_is_full_for_a_while(tmp_path):
    command = [sys.executable, "-c", FULL_DISK, tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.count("failed, and training goes on") == 2
    line = [(step, step) for step in range(1, 21)]
    assert_every_sink_shows(tmp_path / "run", {"a": line, "b": line})


@pytest.mark.parametrize(
    "setting",
    [
        {"console_every": -1},
        {"wandb_name": "a"},
        {"wandb_mode": "x", "wandb_project": "p"},
        {"wandb_project": "team/p", "wandb_entity": "other"},
    ],
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(InputError):
        MetricsConfig(**setting)
