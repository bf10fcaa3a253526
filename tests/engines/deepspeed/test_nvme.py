"""NVMe offload, with real swap files."""

import os
import warnings
from functools import partial

import pytest

from tests import oracle
from tests.contract import suite
from tests.contract.suite import (
    CONFIG,
    SETTINGS,
    arrays,
    assert_close,
    assert_same,
    exported,
    train,
)
from tests.engines.deepspeed.launch import build, job
from tests.engines.deepspeed.test_swaps import swaps_among_gathers
from tests.ranks import run_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not os.environ.get("SCALE_BEMA_TEST_NVME"),
        reason="DeepSpeed compiles its I/O against libaio first: run `make test-nvme`",
    ),
]

on_ranks = partial(run_ranks, preload="tests.engines.deepspeed.preload_nvme")
OFFLOADED = {"optimizer": ["optimizer"], "parameters": ["param"], "both": ["optimizer", "param"]}
each_offload = pytest.mark.parametrize("offloaded", OFFLOADED.values(), ids=OFFLOADED)


@each_offload
def test_contract(offloaded, tmp_path):
    on_ranks(2, suite.run_all, build("NVMeJob", tmp_path / "nvme", offloaded), tmp_path)


@pytest.mark.parametrize("world_size", [1, 2])
def test_gathered_parameters_stay_whole(world_size, tmp_path):
    # One rank gathers nothing, so a view there is of an I/O buffer, which DeepSpeed reuses.
    arguments = "NVMeJob", tmp_path, ["optimizer", "param"], "fp32"
    on_ranks(world_size, swaps_among_gathers, *arguments, with_views=world_size > 1)


def resumes(folder, offloaded):
    # One sub-group, because DeepSpeed does not restore those that are too small for the disk.
    first, second = (job("NVMeJob", folder, offloaded, sub_group_size=10**9) for _ in range(2))
    first.attach(CONFIG)
    trajectory = train(first, range(4))
    first.engine.save_checkpoint(folder)
    bema = second.attach(CONFIG)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", suite.ALARMS)
        second.engine.load_checkpoint(folder)
        assert_same(arrays(second.working()), trajectory[-1])
        trajectory += train(second, range(4, 6))[1:]
        with bema.swapped():
            expected = oracle.average(trajectory, **SETTINGS)
            assert_close(arrays(second.working()), expected, second.dtype)


@pytest.mark.parametrize("kind", ["optimizer", "both"])
def test_engine_checkpoints_carry_the_average(kind, tmp_path):
    on_ranks(2, resumes, tmp_path, OFFLOADED[kind])


def says_what_it_follows(folder, offloaded):
    run = job("NVMeJob", folder / "nvme", offloaded)
    with warnings.catch_warnings(record=True, action="always") as caught:
        bema = run.attach(CONFIG)
        trajectory = train(run, range(3))
        bema.export(folder / "export")
    written = arrays(exported(folder / "export"))
    assert_same({"frozen": written["frozen.weight"]}, {"frozen": run.frozen_weight})

    reference = job("NVMeJob", folder / "reference", offloaded)
    bema.copy_to(reference.engine)
    assert_close(arrays(reference.working()), oracle.average(trajectory, **SETTINGS), run.dtype)
    return sum("under NVMe offload" in str(warning.message) for warning in caught)


@each_offload
def test_it_warns_once_if_the_masters_are_on_disk(offloaded, tmp_path):
    assert on_ranks(2, says_what_it_follows, tmp_path, offloaded) == ["optimizer" in offloaded, 0]
