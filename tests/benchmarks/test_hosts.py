"""Jobs across two hosts in network namespaces. They need root, and are skipped without it."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.scaling import report
from benchmarks.scaling.local_hosts import local_hosts, obstacle

pytestmark = pytest.mark.slow

UPDATE = Path(report.__file__).with_name("update.py")


def run_on_two_hosts(launcher, *program):
    if reason := obstacle(launcher):
        pytest.skip(reason)
    with local_hosts(2) as hosts:
        assert hosts.run(launcher, 1, [str(word) for word in program], limit=240) == 0
    assert hosts.prefix not in subprocess.check_output(["ip", "netns", "list"], text=True)


def test_an_update_sends_nothing_where_a_gather_sends_the_model(tmp_path):
    launcher = "mpi" if find_spec("mpi4py") and not obstacle("mpi") else "torchrun"
    sizes = ["--strong", 2**20, "--weak", 0, "--width", 512, "--repeats", 2]
    run_on_two_hosts(launcher, UPDATE, "--output_dir", tmp_path, *sizes)

    (run,) = json.loads((tmp_path / f"{launcher}_2_ranks_2_hosts.json").read_text())["runs"]
    bema, gather = run["cases"]["bema"], run["cases"]["gather"]
    assert [rank["host"] for rank in bema] == ["host0", "host1"]
    assert [rank["network_bytes"] + rank["loopback_bytes"] for rank in bema] == [0, 0]
    # Each host sends its half of the bf16 weights, and some headers.
    assert all(2**20 < rank["network_bytes"] < 1.5 * 2**20 for rank in gather)
    assert run["state_bytes"] == 8 * 2**19


def test_the_report_names_the_slowest_rank_and_counts_each_host_once(tmp_path):
    pytest.importorskip("matplotlib")
    ranks = [
        {"host": host, "seconds": ms / 1e3, "cpu_seconds": 0, "loopback_bytes": 0}
        | {"network_bytes": {"a": 1000, "b": 20}[host]}
        for host, ms in zip("aabb", (2, 1, 9, 3), strict=True)
    ]
    run = {"scaling": "weak", "parameters": 4e6, "cases": {"idle": ranks, "bema": ranks}}
    result = {"version": 1, "launcher": "mpi", "hardware": "", "load": 0, "runs": [run]}
    (tmp_path / "mpi_4_ranks_2_hosts.json").write_text(json.dumps(result))
    report.summarise(tmp_path)
    row = "| weak | BEMA | mpi | 4 | 2 | 4.0M | 1,020 | 0 | 1.0 | 9.0 | 2 on b | 0.0 |"
    assert row in (tmp_path / "scaling.md").read_text()
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")


# The trainer's way of stopping, without its ten seconds of imports.
STOPS_ONCE = """
import os, socket, subprocess, sys, time
from pathlib import Path
from scale_bema.train.preemption import StopSignals

run, attempt = Path(sys.argv[2]), os.environ.get("SLURM_RESTART_COUNT", "0")
with StopSignals() as signals:
    (run / "stopped").unlink(missing_ok=True)
    (run / f"{attempt}.{socket.gethostname()}").touch()
    if attempt == "0":
        while len(list(run.glob("0.*"))) < 2:
            time.sleep(0.05)
        if os.environ["SLURM_PROCID"] == "0":
            subprocess.check_call(["scancel", "--signal=USR1", os.environ["SLURM_JOB_ID"]])
        while not signals.received:
            time.sleep(0.05)
        (run / "stopped").touch()
"""


def test_slurm_restarts_a_job_whose_ranks_stopped_on_its_signal(tmp_path):
    (tmp_path / "rank.py").write_text(STOPS_ONCE)
    run_on_two_hosts("slurm", tmp_path / "rank.py", "--output_dir", tmp_path)
    left = {path.name for path in tmp_path.iterdir()}
    assert left == {"rank.py", "0.host0", "0.host1", "1.host0", "1.host1"}
