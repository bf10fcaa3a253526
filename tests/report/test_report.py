"""The files that `scale-bema report` writes."""

import json
import math
import shlex
import shutil
import subprocess
import sys
from array import array
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from scale_bema.cli.main import main
from scale_bema.report import panels
from scale_bema.report.advice import advise
from scale_bema.report.run import Run, read_run
from tests import SAMPLES
from tests.report.runs import make_run, trial, tuning

pytestmark = pytest.mark.filterwarnings("error::UserWarning:scale_bema", "error::RuntimeWarning")

LOSSES = {"live": 2, "ema": 3, "bema": 1}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text = set(), {}, []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attributes)["alt"]] = dict(attributes)["src"]

    def handle_data(self, data):
        self.text.append(data)


def drawn(panel, run):
    """A panel's lines by label."""
    axes = Figure().add_subplot()
    assert panel(axes, run)
    return axes, {line.get_label(): line.get_xydata().tolist() for line in axes.lines}


def test_the_panels_show_the_runs_numbers(tmp_path):
    held_out = {10: LOSSES | {"slow/dema": 4}, 30: LOSSES | {"ema": math.nan, "tuned": 0.5}}
    run = read_run(make_run(tmp_path / "run", held_out, tuning=tuning(30), resumes=[20]), "run")
    axes, lines = drawn(panels.held_out, run)
    assert lines["BEMA"] == [[10, 1], [30, 1]] and lines["tuned"] == [[30, 0.5]]
    assert lines["DEMA (slow)"] == [[10, 4]] and lines["not finite"][0][0] == 30
    assert axes.collections[0].get_segments()[0][0, 0] == 20
    _, lines = drawn(panels.search, run)
    assert lines["main average"] == [[-0.25, 1], [0, 1.1], [0.5, 1.3]]
    assert lines["best: BEMA at α = -0.25"] == [[-0.25, 1]] and lines["standard α"] == [[0.5, 1.3]]


def test_a_million_steps_are_thinned_without_losing_a_spike(tmp_path):
    losses = np.ones(10**6)
    losses[[123_456, 900_000]] = 501, np.nan
    run = Run("run", tmp_path, array("d", np.arange(1.0, 10**6 + 1).tobytes()))
    run.losses.frombytes(losses.tobytes())
    axes, lines = drawn(panels.training, run)
    means = lines["mean and range of 1,000 steps"]
    assert len(means) == 1000 and means[123] == [123_500.5, 1.5] and means[900][1] == 1
    assert axes.get_ylim()[1] >= 501 and [x for x, _ in lines["not finite"]] == [900_500.5]


def test_names_stay_text(tmp_path, capsys):
    name = r"_<i>$\nope{$ & {{7*7}} 名"
    average = r"_<i>$\x{$"
    held_out = {step: LOSSES | {f"{average}/bema": 0.5} for step in (10, 30)}
    run = make_run(tmp_path / f"{name}\x1b", held_out, tuning=tuning(20, average))
    assert main(["report", str(run)]) == 0
    page = Page(run / "report.html")
    assert not {"i", "script", "link"} & page.tags
    assert rf"{name}\x1b" in page.text and f"BEMA ({average})" in page.text
    assert any("The search is from step 20" in text for text in page.text)
    assert [source[:22] for source in page.images.values()] == ["data:image/png;base64,"] * 3
    assert "\x1b" not in capsys.readouterr().out
    axes, _ = drawn(panels.search, read_run(run, name))
    assert f"average {average}" in [text.get_text() for text in axes.get_legend().get_texts()]


@pytest.mark.slow
def test_odd_runs_side_by_side_without_torch(tmp_path):
    nan = dict.fromkeys(LOSSES, math.nan)
    many = LOSSES | {f"a{n}/bema": 10.0**n for n in range(31)} | {r"$\x{$/ema": 0.5}
    only_live = tuning(30) | {"best": trial("live", 1), "trials": [trial("live", 1)]}
    all_nan = {n: {"train/loss": math.nan} for n in range(31)}
    runs = [
        make_run(tmp_path / "a/run", {30: {"live": 2}}, tuning=only_live),
        make_run(tmp_path / "b/run", {10: nan, 30: nan}, rows=all_nan),
        make_run(tmp_path / "new", {}, steps=0, checkpoints=[], exports={}),
        make_run(tmp_path / "many", {30: many}),
        make_run(tmp_path / "curves", {10: many, 30: many}),
    ]
    program = (
        "import sys; from scale_bema.cli.main import main; "
        "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, "report", *runs, runs[0]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
    assert done.stdout.count("\n") == 2 * len(runs) + 1
    assert set(map(str, runs)) <= set(Page(tmp_path / "report.html").text)
    with Image.open(tmp_path / "report.png") as image:
        assert image.height > 4 * 500


def test_only_an_earlier_report_is_replaced(tmp_path, capsys):
    run = make_run(tmp_path / "run", {}, steps=0)
    assert main(["report", str(run)]) == main(["report", str(run)]) == 0
    (run / "report.html").write_text("mine")
    assert main(["report", str(run)]) == 2
    assert "is not an earlier report" in capsys.readouterr().err
    assert (run / "report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (None, "is not the folder of a run"),
        ("step,loss\n1,2\n", "has no line with a whole-number step"),
        ('{"step": 2, "eval/live/loss": "1.5"}\n', "eval/live/loss at step 2"),
        ("".join(f'{{"step": {n}, "train/loss": 1}}\n' for n in (1, 2, 1)), "has step 1 after 2"),
    ],
)
def test_folders_that_are_no_run(log, message, tmp_path, capsys):
    if log:
        (tmp_path / "metrics.jsonl").write_text(log)
    assert main(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_advice_on_a_real_run_leads_to_the_weights_with_the_lowest_loss(tmp_path):
    from tests.engines.deepspeed.launch import on_ranks
    from tests.train import runs

    on_ranks(1, runs.small_model, tmp_path / "model")
    runs.write_sums(tmp_path / "train.jsonl", 23)
    runs.write_sums(tmp_path / "test.jsonl", 7, start=100)
    folder = tmp_path / "my run"
    flags = runs.flags(tmp_path, folder, "--bema.tune", "--eval_every", 2)
    runs.run(1, [*flags, "--exit_after_steps", 3])
    stopped = read_run(folder, "run")
    assert stopped.status.startswith("Stopped at step 3 of 6")
    assert main(shlex.split(advise(stopped).location.text)[1:]) == 0

    runs.run(1, flags)
    losses = json.loads((folder / "tuning.json").read_text())["unseen"]
    assert main(["report", str(folder)]) == 0
    assert len(Page(folder / "report.html").images) == 3
    run = read_run(folder, "run")
    assert (run.status, run.resumes) == ("Finished at step 6 of 6.", [3])
    advice = advise(run)
    assert losses[advice.weights.kind] == min(losses.values()) and not advice.location.is_command

    # Without that folder, the sentence has a command that makes the same weights.
    shutil.move(advice.location.text, tmp_path / "moved")
    command = shlex.split(advise(read_run(folder, "run")).location.text)
    assert main(command[1:]) == 0
    runs.assert_same_weights(folder / f"step-6-{advice.weights.kind}", tmp_path / "moved")


def test_late_lines_of_a_run_that_was_killed():
    run = read_run(SAMPLES / "metrics-v2", "run")
    assert (run.last_step, list(run.steps), list(run.held_out)) == (6, [1, 2, 3, 4, 5, 6], [2, 5])
