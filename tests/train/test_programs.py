"""The commands of the README, as real processes under real launchers."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scale_bema.cli.main import main as cli
from scale_bema.metrics import read_attempts
from tests import ROOT
from tests.ranks import free_port
from tests.train import runs

pytestmark = pytest.mark.slow


def deepspeed(ranks, *words):
    launcher = [Path(sys.executable).with_name("deepspeed"), "--master_port", free_port()]
    return [str(word) for word in (*launcher, *["--num_gpus", ranks] * (ranks > 1), *words)]


def finish(command, cwd):
    return subprocess.run(command, cwd=cwd, text=True, capture_output=True, timeout=240)


def test_the_embedded_default_runs_as_a_module_anywhere(tmp_path):
    flags = ["--bema", "--steps", 3, "--data.max_eval_examples", 4]
    done = finish(deepspeed(2, "--module", "scale_bema.train", *flags), tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Held-out loss per response token, on 4 examples") == 1
    assert re.search(r"^Ship runs/.*/bema\nIt holds .* at step 3", done.stdout, re.MULTILINE)
    (run,) = (tmp_path / "runs").iterdir()
    assert runs.weights(run / "bema").keys() == runs.weights(run / "model").keys() != set()
    assert len(list((run / "code").glob("*/.provenance/manifest.json"))) == 1


def test_a_mistake_is_one_line_and_no_traceback(tmp_path):
    done = finish([sys.executable, ROOT / "launch/train.py", "--bema.update_freq", "0"], tmp_path)
    assert (done.returncode, done.stderr) == (2, "error: update_freq must be at least 1, not 0.\n")
    assert not list(tmp_path.iterdir())


def test_the_deepspeed_example(tmp_path):
    example = ROOT / "examples/deepspeed_loop.py"
    done = finish(deepspeed(2, example, "--output_dir", tmp_path, "--steps", 20), tmp_path)
    assert done.returncode == 0, done.stderr
    assert "bema loss at step 20" in done.stdout
    assert (tmp_path / "checkpoints/global_step20/bema/manifest.json").exists()
    assert len(runs.weights(tmp_path / "bema")) == 4


KILLED_AFTER_STEP_5 = """
import os, signal
from scale_bema.train import main, schedule

def seed_or_die(seed, step, step_seed=schedule.step_seed):
    if step == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    return step_seed(seed, step)

schedule.step_seed = seed_or_die
main()
"""


def test_a_killed_and_edited_run_has_one_curve_and_says_which_code_made_it(inputs, tmp_path):
    project, folder = tmp_path / "project", tmp_path / "run"
    project.mkdir()
    subprocess.run(["git", "init", "--quiet"], cwd=project, check=True)
    more = ["--bema", "--save_every", 3, "--eval_every", 2]
    flags = runs.flags(inputs, folder, *more, "--snapshot.enabled", "true")

    (project / "train.py").write_text(KILLED_AFTER_STEP_5)
    assert finish(deepspeed(2, "train.py", *flags), project).returncode != 0
    assert list(runs.curve(folder, "train/loss")) == [1, 2, 3, 4, 5]
    shutil.copy(ROOT / "launch/train.py", project / "train.py")
    resumed = finish(deepspeed(2, "train.py", *flags), project)
    assert resumed.returncode == 0, resumed.stderr
    assert "train.py" in resumed.stdout.partition("Resuming after step 3")[2]

    runs.run(2, runs.flags(inputs, tmp_path / "whole", *more))
    dumps = []
    for run in (folder, tmp_path / "whole"):
        output = run / "dump.json"
        dump = ["metrics", "dump", str(run), f"--output_path={output}", "--error-on-conflicts"]
        assert cli(dump) == 0
        dumps.append({t: v for t, v in json.loads(output.read_text()).items() if "loss" in t})
    assert dumps[0] == dumps[1]
    assert list(dumps[0]["train/loss"]) == list("123456")

    first, second = read_attempts(folder)
    assert (first.steps, second.steps) == (range(1, 4), range(4, 7))
    codes = [(folder / "code" / a.snapshot / "train.py").read_text() for a in (first, second)]
    assert codes == [KILLED_AFTER_STEP_5, (ROOT / "launch/train.py").read_text()]
