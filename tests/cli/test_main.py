import subprocess
import sys

import pytest

from scale_bema.cli.flags import Parser
from scale_bema.cli.main import COMMANDS, main
from tests.provenance.repo import isolate, make_repo

WITHOUT_TORCH = """
import sys
from scale_bema.cli.main import main
from scale_bema.metrics import MetricLogger
from scale_bema.provenance import take_snapshot

with MetricLogger("run", snapshot=take_snapshot("run/code")) as metrics:
    metrics.log(1, {"loss": 1})
assert main(["snapshot", "a"]) == 0
assert main(["metrics", "attempts", "run"]) == 0
assert main(["metrics", "dump", "run", "--output_path", "m.json", "--tensorboard_dir", "tb"]) == 0
assert main(["metrics", "check", "m.json", 'data["loss"]["1"] == 1']) == 0
assert not {"torch", "transformers", "wandb"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_provenance_and_metrics_never_import_torch(tmp_path, monkeypatch):
    isolate(monkeypatch)
    repo = make_repo(tmp_path / "repo", {"a.py": ""})
    command = [sys.executable, "-c", WITHOUT_TORCH]
    done = subprocess.run(command, cwd=repo, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_help_lists_the_commands(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    output = capsys.readouterr().out
    assert [name for name in COMMANDS if name not in output] == []


@pytest.mark.parametrize(
    "command", [*COMMANDS, "metrics attempts", "metrics check", "metrics dump"]
)
def test_a_listed_command_prints_its_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: scale-bema {command}")


@pytest.mark.parametrize("argv", [[], ["nope"], ["metrics"], ["metrics", "check", "file"]])
def test_wrong_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: scale-bema" in capsys.readouterr().err


def test_hyphens_and_underscores_count_alike_in_a_flags_name_only():
    parser = Parser()
    parser.add_argument("--output_dir")
    parser.add_argument_group().add_argument("--world-size")
    parser.add_argument("rest")
    words = ["--output-dir=a-b_c", "--world_size", "d_e", "--output", "--", "--output-dir"]
    args, unknown = parser.parse_known_args(words)
    assert vars(args) == {"output_dir": "a-b_c", "world_size": "d_e", "rest": "--output-dir"}
    assert unknown == ["--output"]


def test_an_error_is_one_line(tmp_path, capsys):
    assert main(["metrics", "check", str(tmp_path / "none.json"), "1 < 2"]) == 2
    message = f"{tmp_path}/none.json cannot be read: No such file or directory."
    assert capsys.readouterr() == ("", f"scale-bema metrics: error: {message}\n")


@pytest.mark.parametrize("digits", [400, 5000])
def test_a_huge_integer_in_a_flag_gets_one_short_line(digits, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["average", "run", "--output_dir", "out", "--update_after", "9" * digits])
    [line] = capsys.readouterr().err.splitlines()
    assert "--update_after" in line and len(line) < 500


def test_commands_run_from_a_checkout_that_is_not_installed(monkeypatch, capsys):
    monkeypatch.setattr("importlib.metadata.Distribution.discover", lambda **_: iter(()))
    with pytest.raises(SystemExit, match="0"):
        main(["snapshot", "--help"])
    assert "scale-bema snapshot" in capsys.readouterr().out
