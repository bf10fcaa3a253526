"""The trainer's `profile` settings."""

import gzip
import json
from collections import Counter

import pytest

from scale_bema.errors import InputError
from scale_bema.train.config import parse_config
from scale_bema.train.progress import Profiler
from scale_bema.train.settings import ProfileSettings
from tests.engines.deepspeed.launch import on_ranks
from tests.train import runs


def labels(trace):
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    return Counter(event["name"] for event in events if event.get("cat") == "user_annotation")


@pytest.mark.slow
def test_the_chosen_rank_traces_the_window_with_bemas_work_labelled(tmp_path):
    on_ranks(1, runs.small_model, tmp_path / "model")
    runs.write_sums(tmp_path / "train.jsonl", 9)
    runs.write_sums(tmp_path / "test.jsonl", 2, start=100)
    more = ["--bema.update_freq", 2, "--eval_every", 4]
    profile = ["--profile.first_step", 2, "--profile.ranks", "[1]"]
    runs.run(2, runs.flags(tmp_path, tmp_path / "traced", *more, *profile))
    runs.run(2, runs.flags(tmp_path, tmp_path / "plain", *more))

    (trace,) = (tmp_path / "traced/profiles").iterdir()
    assert trace.name == "rank1.steps2-4.pt.trace.json.gz"
    found = labels(trace)
    assert [step for step in range(8) if found[f"step {step}"]] == [2, 3, 4]
    assert found["bema.update"] == 3  # the power average updates at each of these steps
    assert found["bema.read"] > 0
    assert found["bema.restore"] > 0
    assert not (tmp_path / "plain/profiles").exists()
    runs.assert_same_weights(tmp_path / "traced/bema", tmp_path / "plain/bema")


@pytest.mark.slow
def test_a_run_that_fails_in_the_window_keeps_its_trace(tmp_path):
    profiler = Profiler(ProfileSettings(first_step=1), tmp_path, rank=0, world_size=1)
    with pytest.raises(ZeroDivisionError), profiler:
        for step in (1, 2):
            with profiler.step(step):
                1 / (2 - step)
    found = labels(tmp_path / "profiles/rank0.steps1-2.pt.trace.json.gz")
    assert found == {"step 1": 1, "step 2": 1}


@pytest.mark.slow
def test_a_trace_that_cannot_be_written_does_not_end_the_run(tmp_path):
    (tmp_path / "profiles").write_text("a file in the way")
    profiler = Profiler(ProfileSettings(first_step=1, steps=1), tmp_path, rank=0, world_size=1)
    with pytest.warns(UserWarning, match="was not written"), profiler.step(1):
        pass


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--profile.first_step 0", "counts from 1"),
        ("--profile.first_step 7 --steps 6", "in a run of 6 steps"),
        ("--profile.first_step 1 --profile.steps 1001", "from 1 to 1000"),
        ("--profile.first_step 1 --profile.ranks []", "must list ranks"),
        ("--profile.ranks [1]", "off without profile.first_step"),
    ],
)
def test_settings_that_would_trace_nothing_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        parse_config(flags.split())


def test_a_rank_that_the_job_lacks_is_refused(tmp_path):
    with pytest.raises(InputError, match="has rank 2, and this job's last is 1"):
        Profiler(ProfileSettings(first_step=1, ranks=[0, 2]), tmp_path, rank=0, world_size=2)
