"""A snapshot of each format, as it was written but for the host, the paths and the packages.

The samples keep `.provenance` as `provenance`, or a snapshot of this repository would skip them.
"""

import json
import shutil
from pathlib import Path

import pytest

from scale_bema.cli.main import main
from tests.provenance.repo import isolate, manifest, snap, tree, write


@pytest.fixture(params=[1, 2])
def stored(request, tmp_path, monkeypatch):
    isolate(monkeypatch)
    path = tmp_path / "snapshots/sweep"
    shutil.copytree(Path(__file__).parent / f"samples/snapshot-v{request.param}", path)
    (path / "provenance").rename(path / ".provenance")
    fields = json.loads((path / ".provenance/manifest.json").read_text())
    assert fields["version"] == request.param
    return path, fields


def test_it_has_the_same_digest_and_is_reused_under_it(stored):
    path, fields = stored
    path = path.rename(path.with_name(fields["digest"][:12]))
    again = snap(path, path.parent)
    assert again.path == path
    assert all(
        manifest(again)[name] == fields[name] for name in ("digest", "files", "git", "diffs")
    )


def test_it_is_verified_when_it_is_reused_by_name(stored, tmp_path, capsys, caplog):
    path, fields = stored
    before = tree(path)
    source = write(tmp_path / "project", {"train.py": "print('later')"})
    command = ["snapshot", "sweep", "--reuse", "--source", str(source), "--dir", str(path.parent)]
    assert main(command) == 0 and capsys.readouterr().out == f"{path}\n"
    assert "REDACTED in sft.yaml" in caplog.text and "after it was taken" not in caplog.text
    assert tree(path) == before
    assert json.loads((path / ".provenance/manifest.json").read_text()) == fields

    write(path, {"train.py": "print('frozem')\n"})
    assert main(command) == 0 and "after it was taken: train.py" in caplog.text
