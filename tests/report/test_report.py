"""The files that `scale-bema report` writes."""

import math
import shlex
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from scale_bema.cli.main import main
from scale_bema.report import plots
from scale_bema.report.summary import Run, read_run
from tests import SAMPLES
from tests.report.runs import Page, make_run, shipped, write_exports

pytestmark = pytest.mark.filterwarnings("error::UserWarning:scale_bema", "error::RuntimeWarning")

LOSSES = {"live": 2, "ema": 3, "bema": 1}


def drawn(draw, run):
    """A plot's axes, and its lines by label. The crosses have no label, but a group id."""
    draw(axes := Figure().add_subplot(), [run])
    lines = (line for line in axes.lines if len(line.get_xydata()))
    return axes, {line.get_gid() or line.get_label(): line.get_xydata().tolist() for line in lines}


def test_the_plots_show_the_runs_numbers(tmp_path):
    held_out = {10: LOSSES | {"slow/dema": 4}, 30: LOSSES | {"ema": math.nan, "tuned": 0.5}}
    run = read_run(make_run(tmp_path / "run", held_out, resumes=[20]), "run")
    axes, lines = drawn(plots.draw_held_out_loss, run)
    assert lines["BEMA"] == [[10, 1], [30, 1]] and lines["tuned"] == [[30, 0.5]]
    assert lines["DEMA (slow)"] == [[10, 4]] and lines["not finite"][0][0] == 30
    assert axes.collections[0].get_segments()[0][0, 0] == 20


@pytest.mark.parametrize("names", [[], ["W" * 40 + str(n) for n in range(9)]])
def test_the_legend_is_not_cut_off(names, tmp_path):
    losses = LOSSES | {"power": math.nan, "tuned": 1} | {f"{name}/bema": 2 for name in names}
    folder = make_run(tmp_path / "run", {10: losses, 30: losses}, resumes=[20])
    run = read_run(folder, "run" + "".join(names))
    for image in [
        *plots.plot_images([run]).values(),
        *plots.plot_images([run] * len(names or "ab")).values(),
    ]:
        pixels = np.asarray(image)
        assert (pixels[:, [0, 1, -2, -1]] == 255).all() and (pixels[[0, 1, -2, -1]] == 255).all()


def test_a_million_steps_are_thinned_without_losing_a_spike():
    losses = np.ones(10**6)
    losses[[123_456, 900_000]] = 501, np.nan
    run = Run(name="run", status="", verdict=None, lines=[])
    run.steps.frombytes(np.arange(1.0, 10**6 + 1).tobytes())
    run.losses.frombytes(losses.tobytes())
    axes, lines = drawn(plots.draw_training_loss, run)
    means = lines["mean and range of 1,000 steps"]
    assert len(means) == 1000 and means[123] == [123_500.5, 1.5] and means[900][1] == 1
    assert axes.get_ylim()[1] >= 501 and [x for x, _ in lines["not finite"]] == [900_500.5]


def test_names_stay_text(tmp_path, capsys):
    name = r"_<i>$\nope{$ & {{7*7}} 名"
    average = r"_<i>$\x{$"
    held_out = {step: LOSSES | {f"{average}/bema": 0.5} for step in (10, 30)}
    record = shipped(weights=f"{average}\x1b", metric="<i>", trials=[("<script>", None)])
    run = make_run(tmp_path / f"{name}\x1b", held_out, exports={"model": 30, "bema": record})
    assert main(["report", str(run)]) == 0
    page = Page(run / "report.html")
    assert not {"i", "script", "link"} & page.tags
    assert rf"{name}\x1b" in page.text and f"BEMA ({average})" in page.text
    assert {rf"It holds {average}\x1b at step 30.", "<i>", "<script>"} <= set(page.text)
    assert [source[:22] for source in page.images.values()] == ["data:image/png;base64,"] * 2
    assert "\x1b" not in capsys.readouterr().out
    axes, _ = drawn(plots.draw_held_out_loss, read_run(run, name))
    assert f"BEMA ({average})" in [text.get_text() for text in axes.figure.legends[0].get_texts()]


@pytest.mark.slow
def test_odd_runs_together_without_torch(tmp_path):
    nan = dict.fromkeys(LOSSES, math.nan)
    many = LOSSES | {f"a{n}/bema": 10.0**n for n in range(31)} | {r"$\x{$/ema": 0.5}
    all_nan = {n: {"train/loss": math.nan} for n in range(31)}
    runs = [
        make_run(tmp_path / "a/run", {30: {"live": 2}}),
        write_exports(tmp_path / "no log", bema=shipped()),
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
    assert done.stdout.count("\nShip ") == len(runs) - 1
    page = Page(tmp_path / "report.html")
    assert {"a/run", "b/run", "no log", "new"} <= set(page.text) and len(page.images) == 2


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
        ('{"step": -1, "train/loss": 1}\n', "has step -1"),
    ],
)
def test_folders_that_are_no_run(log, message, tmp_path, capsys):
    if log:
        (tmp_path / "metrics.jsonl").write_text(log)
    assert main(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_report_repeats_a_real_runs_last_lines(tmp_path, capfd):
    from tests.engines.deepspeed.launch import on_ranks
    from tests.train import runs

    on_ranks(1, runs.small_model, tmp_path / "model")
    runs.write_sums(tmp_path / "train.jsonl", 23)
    runs.write_sums(tmp_path / "test.jsonl", 7, start=100)
    folder = tmp_path / "my run"
    flags = runs.flags(tmp_path, folder, "--bema", "--eval_every", 2)
    runs.run(1, [*flags, "--exit_after_steps", 3])
    stopped = read_run(folder, "run")
    assert stopped.status.startswith("Stopped at step 3 of 6") and stopped.verdict is None
    assert main(shlex.split(stopped.lines[-1].partition(": scale-bema")[2])) == 0
    assert runs.weights(folder / "step-3")

    runs.run(1, flags)
    ending = capfd.readouterr().out.partition("\nShip ")[2]
    assert ending.startswith(f"{folder}/bema\n")
    assert main(["report", str(folder)]) == 0
    assert capfd.readouterr().out.startswith(f"my run: Finished at step 6 of 6.\nShip {ending}")
    run, page = read_run(folder, "run"), Page(folder / "report.html")
    assert run.resumes == [3] and len(page.images) == 2
    assert run.verdict.trials and {name for name, _ in run.verdict.trials} <= set(page.text)


def test_late_lines_of_a_run_that_was_killed():
    run = read_run(SAMPLES / "metrics-v2", "run")
    assert (run.last_step, list(run.steps), list(run.held_out)) == (6, [1, 2, 3, 4, 5, 6], [2, 5])
