"""W&B offline, read back from the files that `wandb sync` would upload."""

import json
import os
import subprocess
import sys

import pytest

from scale_bema.metrics import MetricLogger, MetricsConfig
from tests.metrics.readers import read_jsonl, read_wandb, wandb_records
from tests.provenance.repo import HEX_FAKE, all_bytes, make_repo

TRAIN = """
import sys
from pathlib import Path
from scale_bema.metrics import MetricLogger, MetricsConfig
from scale_bema.provenance import take_snapshot

run = Path("run")
config = MetricsConfig(wandb_project="tests", wandb_mode="offline")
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
    metrics.log(500, {"loss": 9, "eval": 2})
    metrics.log(501, {"loss": 2})
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_the_newest_run_has_the_clean_curve_and_its_code(tmp_path):
    pytest.importorskip("wandb")
    files = {
        "train.py": TRAIN,
        "a.yaml": "lr: 1\n",
        "go.sh": "",
        "wandb/hook.py": "",
        ".env": "A=1",
    }
    repo = make_repo(tmp_path / "repo", files)
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("DATA", "CACHE", "CONFIG")}
    env = os.environ | folders | {"WANDB_RUN_ID": "fixed", "WANDB_RESUME": "must"}
    command = [sys.executable, "train.py", "--hub_token", HEX_FAKE]
    done = subprocess.run(command, cwd=repo, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr

    def one(records, kind):
        return next(getattr(record, kind) for record in records if record.HasField(kind))

    runs = map(wandb_records, (repo / "run/wandb").glob("offline-run-*"))
    first, second = sorted(runs, key=lambda records: one(records, "run").display_name)
    clean = {"loss": [*((step, 1) for step in range(1, 501)), (501, 2)], "eval": [(500, 2)]}
    assert read_wandb(second) == read_jsonl(repo / "run") == clean
    assert one(first, "run").run_group == one(second, "run").run_group != ""
    assert (one(first, "exit").exit_code, one(second, "exit").exit_code) == (1, 0)
    config = {item.key: json.loads(item.value_json) for item in one(second, "run").config.update}
    assert (config["lr"], config["attempt"]["resume_step"]) == (0.5, 500)

    artifact = one(second, "artifact")
    uploaded = {entry.path: entry.local_path for entry in artifact.manifest.contents}
    records = {f".provenance/{name}" for name in ("head.diff", "merge_base.diff", "manifest.json")}
    assert artifact.type == "code" and uploaded.keys() == files.keys() - {".env"} | records
    assert b"+lr: 2" in (repo / uploaded[".provenance/head.diff"]).read_bytes()
    # The code comparer finds a run's code by this entry of its config.
    assert any("code_path" in str(r.config) and artifact.name in str(r.config) for r in second)
    assert HEX_FAKE.encode() not in all_bytes(repo / "run") + all_bytes(tmp_path / "DATA")


def test_training_goes_on_without_wandb(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with MetricLogger(tmp_path, MetricsConfig(wandb_project="tests")) as metrics:
        metrics.log(1, {"loss": 1})
    assert read_jsonl(tmp_path) == {"loss": [(1, 1)]}
    assert "scale-bema[wandb]" in caplog.text
