import contextlib
import os
import re
import tempfile

import pytest
from hypothesis import settings

from tests import DEVICE
from tests.expected_skips import EXPECTED_SKIPS

# Not in a fixture: a process that is started before it would use the cache in the user's home.
TOKEN_CACHE = tempfile.TemporaryDirectory(prefix="token_cache-")

os.environ.update(
    SCALE_BEMA_CACHE_DIR=TOKEN_CACHE.name,
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    TOKENIZERS_PARALLELISM="false",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)

# Tests start more ranks than a machine has GPUs. `make gpu` runs those that need one.
if DEVICE == "cpu":
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

# With more ranks than cores, a gloo thread that wakes up pushes aside the thread whose lock it then
# spins for. Batch scheduling forbids that, and halves the time of a test. Ranks inherit it.
with contextlib.suppress(AttributeError, OSError):  # not Linux, or not allowed
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="allow not even expected skips")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A whole file can skip as it is imported."""
    return _fail_unexpected_skip((yield), collector.config)


def _fail_unexpected_skip(report, config):
    if not report.skipped or hasattr(report, "wasxfail"):
        return report
    _, _, message = report.longrepr
    reason = message.removeprefix("Skipped: ")
    if config.getoption("fail_on_skip"):
        report.outcome, report.longrepr = "failed", f"Skipped under --fail-on-skip: {reason}"
    elif not any(
        skip.allowed and report.nodeid.startswith(skip.tests) and re.match(skip.reason, reason)
        for skip in EXPECTED_SKIPS
    ):
        report.outcome = "failed"
        report.longrepr = f"Skipped, which tests/expected_skips.py does not allow here: {reason}"
    return report
