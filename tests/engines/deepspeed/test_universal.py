"""DeepSpeed's universal checkpoints, made by its own converter, bring the average along."""

import sys

import pytest

from tests.contract.suite import CONFIG, arrays, assert_same, exported, train
from tests.engines.deepspeed.launch import job, on_ranks

pytestmark = pytest.mark.slow


def save(folder):
    run = job("EngineJob", 2, "bf16")
    bema = run.attach(CONFIG)
    train(run, range(4))
    run.engine.save_checkpoint(folder, tag="four")
    bema.export(folder / "before")


def convert(folder):
    from deepspeed.checkpoint import ds_to_universal

    paths = [f"--input_folder={folder}/four", f"--output_folder={folder}/four_universal"]
    workers = ["--num_extract_workers=1", "--num_merge_workers=1"]
    sys.argv[1:] = [*paths, *workers, "--inject_missing_state"]
    ds_to_universal.main(ds_to_universal.parse_arguments())


def load(folder):
    run = job("EngineJob", 2, "bf16", checkpoint={"load_universal": True})
    bema = run.attach(CONFIG)
    run.engine.load_checkpoint(folder)
    assert bema.step == 4
    bema.export(folder / "after")


def test_from_two_ranks_to_three(tmp_path):
    on_ranks(2, save, tmp_path)
    on_ranks(1, convert, tmp_path)
    on_ranks(3, load, tmp_path)
    assert_same(arrays(exported(tmp_path / "after")), arrays(exported(tmp_path / "before")))
