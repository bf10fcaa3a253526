"""`make gpu` as a whole, with kits of empty wheels that stand for what this Python lacks."""

import os
import signal
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from tests import ROOT
from tests.validate_gpu import machine
from tests.validate_gpu.processes import Runner


def add_wheel(kit, name, tag="py3-none-any"):
    kit.mkdir(exist_ok=True)
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        "WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(kit / f"{name}-1.0-{tag}.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{name}-1.0.dist-info/{file}", text)


def start(folder, *options):
    places = [f"--kit={folder / 'kit'}", f"--report={folder / 'report.md'}"]
    command = [sys.executable, "-m", "tests.validate_gpu", *places, *options]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(folder)}
    return subprocess.Popen(command, cwd=ROOT, env=env, stderr=subprocess.PIPE, text=True)


def assert_refused(folder, words):
    process = start(folder)
    error = process.communicate(timeout=120)[1]
    report = (folder / "report.md").read_text()
    assert process.returncode == 1 and "Traceback" not in error
    assert words in error and words in report and "**Failed" in report


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            "--checks test_waits.py test_kernel.py",
            "no test_kernel.py. tests/gpu has test_kernels.py",
        ),
        ("--pretend 9", "invalid choice"),
        ("--checks --benchmarks", "neither checks nor benchmarks"),
    ],
)
def test_a_wrong_option_is_refused_before_the_start(options, words, tmp_path):
    process = start(tmp_path, *options.split())
    assert words in process.communicate(timeout=120)[1] and process.returncode == 2
    assert not (tmp_path / "report.md").exists()


def test_no_kit(tmp_path):
    assert_refused(tmp_path, "Run `make gpu-kit KIT_PYTHON=3.")


def test_a_kit_for_another_python(tmp_path):
    add_wheel(tmp_path / "kit", "pydantic_core", tag="cp39-cp39-manylinux2014_x86_64")
    assert_refused(tmp_path, "not a supported wheel")


def test_a_missing_package(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_NEEDED", "no-such-package")
    with pytest.raises(machine.NotReady, match=r"KIT_EXTRA='.*no-such-package"):
        machine.versions(Runner(tmp_path, {}, deadline=0))


@pytest.mark.slow
def test_no_gpu(tmp_path):
    add_wheel(tmp_path / "kit", "triton")
    assert_refused(tmp_path, "sees no GPU")


@pytest.mark.slow
def test_an_interrupted_rehearsal_leaves_its_report_and_nothing_else(tmp_path):
    add_wheel(tmp_path / "kit", "triton")
    (tmp_path / "conftest.py").write_text("from tests.conftest import *")
    (tmp_path / "test_some.py").write_text(
        "import os, time\n"
        f"def test_orphan(): os.system('setsid sleep 600 & echo $! > {tmp_path}/pid')\n"
        "def test_slow(): time.sleep(600)\n"
    )
    process = start(tmp_path, "--pretend=1", "--minutes=3", f"--checks={tmp_path}/test_some.py")
    report = tmp_path / "report.md"
    while not (report.exists() and "::test_slow" in report.read_text()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
    for words in ("**Unfinished on the pretend device: 1 running", "::test_orphan PASSED"):
        assert words in report.read_text()
    process.send_signal(signal.SIGTERM)
    assert process.wait(10) == 1
    for words in ("no GPU run", "interrupted by SIGTERM", "1 failed, 3 not run"):
        assert words in report.read_text()
    assert "| triton | 1.0 |" in report.read_text()
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert not list(tmp_path.glob("gpu-*"))
