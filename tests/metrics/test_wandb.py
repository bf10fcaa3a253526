"""W&B offline, read back from the files that `wandb sync` would upload."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from scale_bema.metrics import MetricLogger, MetricsConfig
from tests.metrics.readers import read_jsonl, read_wandb, wandb_records
from tests.provenance.repo import HEX_FAKE, all_bytes, make_repo, write

TRAIN = """
import sys
from pathlib import Path
from scale_bema.metrics import MetricLogger, MetricsConfig
from scale_bema.provenance import take_snapshot

run = Path("run")
config = MetricsConfig(wandb_project="team/tests", wandb_mode="offline", wandb_save_code=True)
settings = {"lr": 0.5, "hub_token": sys.argv[2]}

def launch(resume_step):
    code = take_snapshot(run / "code", exclude=[run], run_config=settings)
    return MetricLogger(run, config, resume_step=resume_step, snapshot=code, run_config=settings)

try:
    with launch(0) as metrics:
        for step in range(1, 506):
            metrics.log(step, {"loss": 1})
        raise MemoryError
except MemoryError:
    Path("a.yaml").write_text("lr: 2\\n")
with launch(500) as metrics:
    metrics.log(500, {"loss": 1, "eval": 2})
    metrics.log(501, {"loss": 2})
assert "torch" not in sys.modules
"""


def run_script(command, folder, home, **variables):
    """W&B gets no address but one on this machine, and no folder outside the test's."""
    pytest.importorskip("wandb")
    env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    env |= {f"WANDB_{kind}_DIR": str(home / kind) for kind in ("DATA", "CACHE", "CONFIG")}
    env |= {"WANDB_ERROR_REPORTING": "false", "NETRC": str(home / "netrc"), "no_proxy": "127.0.0.1"}
    with socket.create_server(("127.0.0.1", 0)) as silent:  # It never answers.
        env |= {"WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}", **variables}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run(
            [sys.executable, *command], cwd=folder, env=env, timeout=240, **options
        )
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr
    return done.stderr


@pytest.mark.slow
def test_the_newest_run_has_the_clean_curve_and_its_code(tmp_path):
    files = {
        "train.py": TRAIN,
        "a.yaml": "lr: 1\n",
        "go[1].sh": "",
        "wandb/hook.py": "",
        ".env": f"TOKEN={HEX_FAKE}",
    }
    repo = make_repo(tmp_path / "repo", files)
    command = ["train.py", "--hub_token", HEX_FAKE]
    run_script(command, repo, tmp_path, WANDB_RUN_ID="fixed", WANDB_RESUME="must")

    def one(records, kind):
        return next(getattr(record, kind) for record in records if record.HasField(kind))

    runs = map(wandb_records, (repo / "run/wandb").glob("offline-run-*"))
    first, second = sorted(runs, key=lambda records: one(records, "run").display_name)
    clean = {"loss": [*((step, 1) for step in range(1, 501)), (501, 2)], "eval": [(500, 2)]}
    assert read_wandb(second) == read_jsonl(repo / "run") == clean
    assert one(first, "run").run_group == one(second, "run").run_group != ""
    assert (one(second, "run").entity, one(second, "run").project) == ("team", "tests")
    assert (one(first, "exit").exit_code, one(second, "exit").exit_code) == (1, 0)
    config = {item.key: json.loads(item.value_json) for item in one(second, "run").config.update}
    assert (config["lr"], config["attempt"]["resume_step"]) == (0.5, 500)

    artifact = one(second, "artifact")
    uploaded = {entry.path: entry.local_path for entry in artifact.manifest.contents}
    records = {f".provenance/{name}" for name in ("head.diff", "merge_base.diff", "manifest.json")}
    assert artifact.type == "code" and uploaded.keys() == files.keys() - {".env"} | records
    assert b"+lr: 2" in (repo / uploaded[".provenance/head.diff"]).read_bytes()
    # It is all in the W&B run's folder, and also among its files, whose paths survive a move.
    [folder] = (repo / "run/wandb").glob(f"offline-run-*{one(second, 'run').run_id}")
    assert all(Path(path).is_relative_to(folder) for path in uploaded.values())
    saved = {item.path for record in second for item in record.files.files}
    assert saved >= {f"code/{name}" for name in uploaded}
    assert (folder / "files/code/a.yaml").read_text() == "lr: 2\n"
    # The code comparer finds a run's code by this entry of its config.
    assert any("code_path" in str(r.config) and artifact.name in str(r.config) for r in second)
    assert HEX_FAKE.encode() not in all_bytes(repo / "run") + all_bytes(tmp_path / "DATA")


SAVES_CODE = """
import os, wandb
from scale_bema.metrics import MetricLogger, MetricsConfig
from scale_bema.metrics.wandb import is_code_wanted
from scale_bema.provenance import take_snapshot

def launch(folder):
    config = MetricsConfig(wandb_project="tests", wandb_mode="offline")
    MetricLogger(folder, config, snapshot=take_snapshot("../code")).close()

launch("../default")
settings = wandb.setup().settings
with wandb.init(mode="offline", dir="../own", save_code=True):
    assert is_code_wanted(None) and not is_code_wanted(False)
settings.update_from_env_vars({"WANDB_SAVE_CODE": "true"})
launch("../asked")
settings.update_from_env_vars({"WANDB_DISABLE_CODE": "true"})
assert not is_code_wanted(None) and not is_code_wanted(True)
"""


@pytest.mark.slow
def test_wandbs_own_setting_decides_and_only_the_snapshot_is_sent(tmp_path):
    repo = make_repo(tmp_path / "repo", {"train.py": ""})
    write(repo, {"train.py": f"{SAVES_CODE}\nprivate_idea = '{HEX_FAKE}'\n"})
    run_script(["train.py"], repo, tmp_path)
    assert b"private_idea" not in all_bytes(tmp_path / "default")
    sent = all_bytes(tmp_path / "asked")
    assert b"+private_idea = 'REDACTED'" in sent and HEX_FAKE.encode() not in sent


BLOCKED = """
import logging, time
from pathlib import Path
from scale_bema.metrics import MetricLogger, MetricsConfig

def wait_for(condition):
    while not condition():
        time.sleep(0.05)

warnings = []
logging.getLogger("scale_bema.metrics.wandb").addFilter(lambda r: warnings.append(r) or True)
Path("run").mkdir()
blocker = Path("run/wandb")  # A file where W&B needs its folder.
blocker.touch()
metrics = MetricLogger("run", MetricsConfig(wandb_project="tests", wandb_mode="offline"))
wait_for(lambda: warnings)
for step in (1, 2, 3):
    metrics.log(step, {"loss": step})
for step in (2, 1):
    metrics.log(step, {"eval": 10 * step})
blocker.unlink()
wait_for(lambda: list(blocker.glob("*/*.wandb")))
metrics.log(4, {"loss": 4, "eval": 40})
metrics.close()
"""


@pytest.mark.slow
def test_a_start_is_retried_and_neither_earlier_nor_late_points_are_lost(tmp_path):
    messages = run_script(["-c", BLOCKED], tmp_path, tmp_path)
    assert messages.count("W&B did not start") == 1 and "never started" not in messages
    [run] = (tmp_path / "run/wandb").glob("offline-run-*")
    curves = read_wandb(records := wandb_records(run))
    assert curves["loss"] == [(1, 1), (2, 2), (3, 3), (4, 4)]
    on_own_axis = {dict(curves["eval_step"])[row]: value for row, value in curves["eval"]}
    assert on_own_axis == {1: 10, 2: 20, 4: 40}
    assert ("eval", "eval_step") in {(r.metric.name, r.metric.step_metric) for r in records}


GOES_BACK = """
from scale_bema.metrics import MetricLogger, MetricsConfig
with MetricLogger("run") as metrics:
    for step in range(1, 7):
        metrics.log(step, {"loss": 9})
with MetricLogger("run", MetricsConfig(wandb_project="tests", wandb_mode="offline")) as metrics:
    for step in (7, 4, 5, 6):
        metrics.log(step, {"loss": 1})
    metrics.log(2, {"loss": 2})
"""


@pytest.mark.slow
def test_a_rollback_and_a_replaced_value_each_lead_to_a_run_with_the_clean_curve(tmp_path):
    run_script(["-c", GOES_BACK], tmp_path, tmp_path)
    runs = [wandb_records(run) for run in (tmp_path / "run/wandb").glob("offline-run-*")]
    runs.sort(key=lambda records: max(r.run.start_time.ToNanoseconds() for r in records))
    opened, rolled_back, newest = (read_wandb(records)["loss"] for records in runs)
    assert opened[:6] == [(step, 9) for step in range(1, 7)]
    assert rolled_back[:5] == [(1, 9), (2, 9), (3, 9), (4, 1), (5, 1)]
    assert newest == [(1, 9), (2, 2), (3, 9), (4, 1), (5, 1), (6, 1)]


NOT_LOGGED_IN = """
from scale_bema.metrics import MetricLogger, MetricsConfig
with MetricLogger("run", MetricsConfig(wandb_project="tests")) as metrics:
    metrics.log(1, {"loss": 1})
"""


@pytest.mark.slow
def test_a_run_that_never_starts_online_is_left_to_be_synced(tmp_path):
    assert "never started" in run_script(["-c", NOT_LOGGED_IN], tmp_path, tmp_path)
    [run] = (tmp_path / "run/wandb").glob("offline-run-*")
    assert read_wandb(wandb_records(run)) == {"loss": [(1, 1)]}


def test_training_goes_on_without_wandb(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with MetricLogger(tmp_path, MetricsConfig(wandb_project="tests")) as metrics:
        metrics.log(1, {"loss": 1})
    assert read_jsonl(tmp_path) == {"loss": [(1, 1)]}
    assert "scale-bema[wandb]" in caplog.text
