"""The trainer as a program: the README's commands, crashes and signals under real launchers."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from scale_bema.cli.main import main as cli
from scale_bema.metrics import read_attempts
from tests import ROOT
from tests.engines.deepspeed.launch import on_ranks
from tests.launch import test_scripts as scripts
from tests.launch.test_other_hosts import wait_until
from tests.ranks import RankFailed, free_port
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
from scale_bema.train import loop, main

def seed_or_die(seed, step, step_seed=loop.step_seed):
    if step == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    return step_seed(seed, step)

loop.step_seed = seed_or_die
main()
"""


def run_script(script, argv):
    os.chdir(script.parent)
    sys.argv[1:] = map(str, argv)
    runpy.run_path(str(script), run_name="__main__")


def test_a_killed_and_edited_run_has_one_curve_and_names_its_code(inputs, tmp_path, capsys):
    project, folder = tmp_path / "project", tmp_path / "run"
    project.mkdir()
    subprocess.run(["git", "init", "--quiet"], cwd=project, check=True)
    more = ["--bema", "--save_every", 3, "--eval_every", 2]
    flags = runs.flags(inputs, folder, *more, "--snapshot.enabled", "true")

    (project / "train.py").write_text(KILLED_AFTER_STEP_5)
    with pytest.raises(RankFailed):
        on_ranks(2, run_script, project / "train.py", flags)
    assert list(runs.curve(folder, "train/loss")) == [1, 2, 3, 4, 5]
    shutil.copy(ROOT / "launch/train.py", project / "train.py")
    on_ranks(2, run_script, project / "train.py", flags)
    assert "train.py" in capsys.readouterr().out.partition("Resuming after step 3")[2]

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


RANK_1_DIES_ONCE = """
import os, signal
from scale_bema.train import loop, main

def seed_or_die(seed, step, step_seed=loop.step_seed):
    if (step, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (5, "1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    return step_seed(seed, step)

loop.step_seed = seed_or_die
main()
"""


def test_torchrun_restarts_a_run_on_two_nodes_and_it_ends_as_if_unbroken(inputs, whole, tmp_path):
    (tmp_path / "train.py").write_text(RANK_1_DIES_ONCE)
    more = [*runs.BEMA, "--save_every", 3, "--async_save", "false"]
    words = [ROOT / "launch/torchrun.sh", tmp_path / "train.py"]
    command = [*words, *map(str, runs.flags(inputs, tmp_path / "run", *more))]
    env = scripts.meeting_point() | {"NODES": "2", "RANKS_PER_NODE": "1", "PET_MAX_RESTARTS": "1"}
    nodes = [scripts.start(command, NODE_RANK=node, **env) for node in "01"]
    for status, errors in map(scripts.finish, nodes):
        assert status == 0, errors
    assert [a.steps for a in read_attempts(tmp_path / "run")] == [range(1, 4), range(4, 7)]
    runs.assert_same_run(tmp_path / "run", whole)


def test_sigterm_to_deepspeed_ends_its_ranks_after_a_checkpoint(inputs, tmp_path):
    """Their output's reader goes too, as a terminal or an ssh connection would."""
    flags = runs.flags(inputs, tmp_path, "--bema", "--steps", 10**5, "--save_every", 10**5)
    command = deepspeed(2, ROOT / "launch/train.py", *flags)
    job = subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    metrics, family = tmp_path / "metrics.jsonl", []
    try:
        wait_until(lambda: metrics.exists() and "train/loss" in metrics.read_text(), job)
        family = psutil.Process(job.pid).children(recursive=True)
        assert len(family) >= 3
        job.terminate()
        job.stdout.close()
        job.wait()
        # An orphan may stay a zombie, where nobody reaps it.
        wait_until(lambda: not any(map(is_running, family)))
    finally:
        for process in filter(is_running, family):
            process.kill()
        job.kill()
    assert (tmp_path / "stopped").exists()
    assert runs.saved_steps(tmp_path) == [f"step-{max(runs.curve(tmp_path, 'train/loss')):08d}"]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
