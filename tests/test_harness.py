"""Neither a skip nor a crash of a rank can leave the tests green."""

import ctypes
import os
import shutil
import subprocess
import sys
import time

import pytest

from tests import ROOT
from tests.ranks import RankFailed, run_ranks

pytestmark = pytest.mark.slow

NEEDS_GPU = "def test_it(): pytest.skip('needs a GPU')"


@pytest.mark.parametrize(
    ("folder", "source", "options", "passes"),
    [
        ("gpu", NEEDS_GPU, [], True),
        ("gpu", NEEDS_GPU, ["--fail-on-skip"], False),
        ("hook", NEEDS_GPU, [], False),
        ("gpu", "@pytest.mark.skip('it is flaky')\ndef test_it(): pass", [], False),
        ("gpu", "pytest.importorskip('no_such_engine')", [], False),
    ],
    ids=["listed", "no skip allowed", "another test", "another reason", "a whole file"],
)
def test_only_a_listed_skip_passes(folder, source, options, passes, tmp_path):
    tests = tmp_path / "tests"
    (tests / folder).mkdir(parents=True)
    for name in ("__init__.py", "conftest.py", "expected_skips.py"):
        shutil.copy(ROOT / "tests" / name, tests)
    (tests / folder / "test_some.py").write_text(f"import pytest\n{source}")
    command = [sys.executable, "-m", "pytest", *options]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode == 0) == passes, done.stdout
    assert ("1 skipped" if passes else "Skipped") in done.stdout


def crash_once_outside_python(marker):
    if not marker.exists():
        marker.touch()
        thread, nowhere = ctypes.c_ulong(), ctypes.c_void_p(8)
        ctypes.CDLL(None).pthread_create(ctypes.byref(thread), None, nowhere, None)
        time.sleep(60)
    return "survived"


def test_a_crash_of_a_rank_fails_the_test(tmp_path):
    with pytest.raises(RankFailed, match="Segmentation fault"):
        run_ranks(1, crash_once_outside_python, tmp_path / "crashed", preload="torch.distributed")


def test_only_a_listed_test_runs_again_and_says_so(tmp_path, monkeypatch):
    listed = "tests/engines/megatron/test_contract.py::test_contract[dp2-overlap] (call)"
    monkeypatch.setenv("PYTEST_CURRENT_TEST", listed)
    with pytest.warns(UserWarning, match="Running again"):
        found = run_ranks(
            1, crash_once_outside_python, tmp_path / "crashed", preload="torch.distributed"
        )
    assert found == ["survived"]
