"""`scale-bema doctor`, on this installation and on ones that a test has spoilt."""

from importlib.metadata import version

import pytest

from scale_bema.cli import doctor
from scale_bema.cli.main import main


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder whose packages and programs hide the installed ones."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return tmp_path


@pytest.mark.slow
def test_what_the_tests_run_on_is_usable(tmp_path, monkeypatch, capsys):
    # The tests hide any GPU from torch. Were it still listed, that would count as broken.
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    status, output = main(["doctor"]), capsys.readouterr().out
    assert status == 0, output
    usable = {line.split()[1] for line in output.splitlines() if line.startswith("ok ")}
    assert {"packages", "collectives", "kernels", "deepspeed", "megatron"} <= usable
    for package in ("torch", "transformers", "deepspeed", "megatron-core"):
        assert f"{package} {version(package)}" in output


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ImportError('no\\n\\x1b[2Jsymbol')", "ImportError: no [2Jsymbol"),
        ("import os; os.kill(os.getpid(), 9)", "the check crashed: Killed"),
        ("raise SystemExit('bye')", "ended with status 1: bye"),
    ],
)
def test_a_torch_that_does_not_load_spoils_only_its_own_part(site, source, message, capsys):
    (site / "torch.py").write_text(source)
    assert main(["doctor", "devices", "versions"]) == 1
    problem, remedy, rest = capsys.readouterr().out.split("\n", 2)
    assert problem.startswith("broken  devices")
    assert message in problem
    assert "-> Install a build of torch" in remedy
    assert "ok      packages" in rest


def test_a_check_that_hangs_is_ended(site, monkeypatch, capsys):
    (site / "torch.py").write_text("import time; time.sleep(60)")
    monkeypatch.setattr(doctor, "TIMEOUT_SECONDS", 0.2)
    assert main(["doctor", "devices"]) == 1
    assert "no answer within 0.2 s" in capsys.readouterr().out


@pytest.mark.parametrize(("part", "name"), [("versions", "transformers"), ("deepspeed",) * 2])
def test_an_unsupported_version_comes_with_its_pip_command(site, part, name, capsys):
    (site / f"{name}-0.1.dist-info").mkdir()
    (site / f"{name}-0.1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 0.1\n")
    assert main(["doctor", part]) == 1
    output = capsys.readouterr().out
    assert f"{name} is 0.1, outside" in output
    assert f"-> pip install '{name}" in output


@pytest.mark.slow
def test_a_gpu_that_torch_cannot_use_is_a_failure(site, monkeypatch, capsys):
    (site / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Some card (UUID: GPU-1)'\n")
    (site / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["doctor", "devices"]) == 1
    assert "broken  gpu         1 GPU(s), and torch" in capsys.readouterr().out


def test_an_unknown_part_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "horovod"])
    assert "The parts are versions, devices" in capsys.readouterr().err
