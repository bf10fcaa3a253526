"""Several runs in one report: their curves, and what differs in their settings and code."""

import hashlib
import json
import math
import os
import random
import shutil
import subprocess
import zipfile

import pytest
from matplotlib.figure import Figure

from scale_bema.cli.main import main
from scale_bema.metrics.attempts import next_attempt, record_attempt
from scale_bema.provenance import Snapshot, SnapshotConfig, take_snapshot
from scale_bema.provenance.manifest import read_manifest
from scale_bema.report import plots
from scale_bema.report.differences import compare, compare_code
from scale_bema.report.summary import read_run
from tests import SAMPLES
from tests.report.runs import Page, make_run, shipped, write_exports, write_trainer_state

KEY = "Zq8" + hashlib.sha256(b"made up").hexdigest()[:12] + "LmW4xT7bRk" + "P2vNc9HsJd"


def store(path, files, **fields):
    """A snapshot as the last release stored it, whatever the files hold."""
    manifest = json.loads((SAMPLES / "snapshot-v2/provenance/manifest.json").read_text())
    (path / ".provenance").mkdir(parents=True)
    manifest |= {"files": {}, "skipped": {}, "allowed": [], "redacted": [], **fields}
    for name, text in files.items():
        (path / name).write_text(text)
        manifest["files"][name] = {"sha256": hashlib.sha256(text.encode()).hexdigest()}
    (path / ".provenance/manifest.json").write_text(json.dumps(manifest))
    return Snapshot(path, read_manifest(path))


def run_of(folder, snapshot=None, config=None):
    """A loop of one's own. `snapshot` may be the files of one."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(snapshot, dict):
        snapshot = store(folder / "code/0123", snapshot)
    record_attempt(folder, next_attempt(folder, None, 0, snapshot))
    if config:
        (folder / "config.yaml").write_text(config)
    return folder


def differences(*folders):
    return compare({folder.name: folder for folder in folders})


def report(tmp_path, capsys, *folders):
    assert main(["report", *map(str, folders), f"--output_dir={tmp_path}"]) == 0
    return capsys.readouterr().out, Page(tmp_path / "report.html")


def test_each_run_has_one_colour_and_its_own_numbers(tmp_path):
    runs = []
    for n in range(8):
        held_out = {10: {"live": n + 2, "bema": n + 1}, 30: {"live": math.nan, "x/bema": 9}}
        rows = {1: {"train/loss": n}}
        runs.append(
            read_run(make_run(tmp_path / str(n), held_out, rows=rows), f"{'_' * 30}{n}{'x' * 30}")
        )
    training, held_out = Figure().add_subplot(), Figure().add_subplot()
    plots.draw_training_loss(training, runs)
    plots.draw_held_out_loss(held_out, runs)
    colours = {line.get_color(): line.get_ydata()[0] for line in training.lines}
    assert [*colours.values()] == [*range(8)]
    for colour, n in colours.items():
        own = [line for line in held_out.lines if line.get_color() == colour]
        firsts = {line.get_linestyle(): line.get_xydata()[0] for line in own[:3]}
        assert ([*firsts["--"]], [*firsts["-"]], firsts["None"][0]) == (
            [10, n + 2],
            [10, n + 1],
            30,
        )
    legend = [text.get_text() for text in held_out.figure.legends[0].get_texts()]
    assert legend == [
        *(f"{n + 1}  …________{n}xxxxxxxx…" for n in range(8)),
        "live weights",
        "average",
        "not finite",
    ]


def test_the_page_and_the_terminal_show_what_differs_as_text(tmp_path, capsys):
    old = {"train.py": "a = 1\nb = 2\n", "same.py": "untouched\n", "gone.py": "x\n"}
    new = {"train.py": "a = 1\nb = '</pre><i>\x1b'\n", "same.py": "untouched\n", "<u>.py": "y\n"}
    first = run_of(tmp_path / "a/run", old, "seed: 7\nlag: 10\nopt: {lr: 0.5}\noutput_dir: a")
    second = run_of(tmp_path / "b/run", new, 'seed: 7\nlag: 10.0\nopt: {lr: <i>}\n<b>: "\\e"')
    bare = write_exports(tmp_path / "<s>", bema=shipped())
    out, page = report(tmp_path, capsys, first, second, bare)
    assert out.splitlines()[-7:-1] == [
        "Settings that differ (a/run | b/run):",
        "  opt.lr: 0.5 | <i>",
        r"  <b>: (not set) | \x1b",
        "Versions: the same in a/run, b/run.",
        "Code from a/run to b/run: edited train.py; added <u>.py; removed gone.py.",
        "<s>: It has no code snapshot. It records no settings.",
    ]
    shown = {"opt.lr", "<i>", "@@ -1,2 +1,2 @@", "-b = 2", r"+b = '</pre><i>\x1b'", "+y", "-x"}
    assert shown <= set(page.text) and not {"seed", "lag", "same.py"} & set(page.text)
    assert not {"i", "u", "b", "s", "script"} & page.tags


@pytest.mark.parametrize("seed", range(5))
def test_a_diff_turns_one_file_into_the_other(seed, tmp_path):
    choose = random.Random(seed)
    lines = [f"{choose.choice(['', '-- ', '++ ', '@@ '])}line {n % 9}\n" for n in range(60)]
    texts = ["".join(line for line in lines if choose.random() < 0.9) for _ in range(2)]
    old, new = (store(tmp_path / str(n), {"f": text}) for n, text in enumerate(texts))
    [change] = compare_code(old, new).files
    patch = "\n".join(["--- a/f", "+++ b/f", *change.diff, ""])
    subprocess.run(["git", "apply"], input=patch, cwd=old.path, text=True, check=True)
    assert (old.path / "f").read_text() == texts[1]


def test_no_secret_is_shown(tmp_path, capsys):
    """The first run's release missed them, or they were allowed or put back."""
    files = {"missed.py": f"x = '{KEY}'\n", "allowed": "swordfish", "left-out": "swordfish"}
    files |= {"edited.py": "1\n", "marked.py": "pw = 'swordfish'  # pragma: allowlist secret\n"}
    old = store(tmp_path / "old", files, allowed=["allowed"])
    (old.path / "edited.py").write_text("swordfish")
    files = {"edited.py": "2\n", "marked.py": "pw = 'REDACTED'\n"}
    new = store(tmp_path / "new", files, skipped={"left-out": "secret"})
    first = run_of(tmp_path / "a", old, f"judge: {KEY}\nword: swordfish")
    out, page = report(tmp_path, capsys, first, run_of(tmp_path / "b", new, "word: REDACTED"))
    everything = out + "".join(page.text)
    assert KEY not in everything and "swordfish" not in everything
    assert {"-x = 'REDACTED'", "allowed", "left-out", "edited.py", "marked.py"} <= set(page.text)


@pytest.mark.parametrize("other", ["", "lr: 1"])
def test_redacted_values_are_not_called_the_same(other, tmp_path, capsys):
    runs, fields = [], {"redacted": ["a.py"], "skipped": {".env": "secret"}}
    for name, config in {"a": f"split: {KEY}", "b": f"split: {KEY[::-1]}\n{other}"}.items():
        snapshot = store(tmp_path / f"code-{name}", {"a.py": "x = 'REDACTED'\n"}, **fields)
        runs.append(run_of(tmp_path / name, snapshot, config))
    out, page = report(tmp_path, capsys, *runs)
    for text in (out.lower(), "\n".join(page.text).lower()):
        assert "compared in split" in text and "compared in .env, a.py" in text
        assert text.count("the same") == 1  # The versions are.


def test_diffs_are_limited(tmp_path):
    files = {"bytes": "x" * 1_000_001, "lines": "\n" * 10_001, "zeros": "\0"}
    files |= {f"file {n}": "x\n" * 500 for n in range(210)}
    changes = compare_code(store(tmp_path / "a", {}), store(tmp_path / "b", files))
    assert [len(file.diff) for file in changes.files] == [0] * 3 + [400] * 10 + [0] * 187
    assert changes.unlisted == 13 and all(file.note for file in changes.files)


def test_runs_that_share_a_snapshot_keep_their_own_settings(tmp_path):
    (tmp_path / "project").mkdir()
    (source := tmp_path / "project/train.py").write_text("pass\n")
    shared = SnapshotConfig(dir=str(tmp_path / "snapshots"))
    runs = [
        run_of(tmp_path / name, take_snapshot(tmp_path, shared, source=source, run_config=config))
        for name, config in {"a": {"lr": 1}, "b": {"lr": 2}}.items()
    ]
    found = differences(*runs)
    assert found.settings.rows == {"lr": ["1", "2"]} and not found.code[0][2].paths
    shutil.rmtree(tmp_path / "snapshots")
    assert all("is gone" in note for note in differences(*runs).notes)


def test_commits_and_packages(tmp_path):
    sample = json.loads((SAMPLES / "snapshot-v2/provenance/manifest.json").read_text())
    for name in "ab":
        launch = sample["launch"] | {"packages": {"python": "3", "torch": name}}
        git = sample["git"] | {"commit": name * 7}
        run_of(tmp_path / name, store(tmp_path / f"code-{name}", {}, git=git, launch=launch))
    rows = differences(tmp_path / "a", tmp_path / "b").versions.rows
    assert rows == {"commit": ["aaaaaaa", "bbbbbbb"], "torch": ["a", "b"]}


def test_a_later_evaluation_is_not_the_launch_that_is_compared(tmp_path):
    runs = [run_of(tmp_path / name, {name: ""}) for name in "ab"]
    (runs[0] / "metrics.jsonl").write_text('{"step": 5, "train/loss": 1}\n')
    record_attempt(runs[0], next_attempt(runs[0], None, 5, store(tmp_path / "other", {})))
    assert differences(*runs).code[0][2].paths == {"added": ["b"], "removed": ["a"]}


def test_snapshots_of_both_earlier_releases(tmp_path):
    for version in ("v1", "v2"):
        path = shutil.copytree(SAMPLES / f"snapshot-{version}", tmp_path / version / "code/0123")
        (path / "provenance").rename(path / ".provenance")
    found = differences(tmp_path / "v1", tmp_path / "v2")
    assert found.code[0][2].paths["added"] == ["notes.bin"] and not found.notes
    assert compare({name: SAMPLES / name / "run" for name in ("run-v1", "run-v2")}).settings.rows


def test_megatrons_settings_are_its_flags(tmp_path):
    commands = {"a": "--lr 1 --bf16 --data-path x y --save a", "b": "--data-path x y --lr=2"}
    for name, command in commands.items():
        path = shutil.copytree(SAMPLES / "pretrain-v2", tmp_path / name) / "attempts.jsonl"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"command": command.split()}))
    rows = differences(tmp_path / "a", tmp_path / "b").settings.rows
    assert rows == {"--lr": ["1", "2"], "--bf16": ["true", "(not set)"]}


@pytest.mark.slow
def test_a_trainers_arguments_are_read_without_running_them(tmp_path):
    import torch
    from transformers import TrainingArguments

    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for name, schedule in {"a": "linear", "b": "cosine", "c": "linear"}.items():
        write_trainer_state(checkpoint := tmp_path / name / "checkpoint-5", 5)
        arguments = TrainingArguments(name, lr_scheduler_type=schedule, hub_token=name * 9)
        arguments.extra = Call()
        torch.save(arguments, checkpoint / "training_args.bin")
    zipfile.ZipFile(checkpoint / "training_args.bin", "w").close()
    found = differences(*(tmp_path / name for name in "abc"))
    assert found.settings.rows == {"lr_scheduler_type": ["linear", "cosine"]}
    assert "no settings" in found.notes[2] and not (tmp_path / "made").exists()


@pytest.mark.parametrize("config", ["[1]", "{", "a: &a [*a]", "a: 2020-01-01\n1: {}", "a: .nan"])
def test_odd_settings_end_no_report(config, tmp_path):
    found = differences(run_of(tmp_path / "a", {}, config), run_of(tmp_path / "b", {}, "a: 1"))
    assert found.settings.rows["a"][1] == "1"
