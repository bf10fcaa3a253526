"""`scale-bema average` on the checkpoints of a run with --lora."""

import json

import pytest

from tests.posthoc.folders import assert_close, refusal
from tests.posthoc.sharded import averaged
from tests.train import runs

pytestmark = pytest.mark.slow


def test_the_result_is_the_adapter_that_the_run_averaged(inputs, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    flags = "--lora", "--save_every=2", "--keep_checkpoints=3", "--bema.lag=3", *runs.STANDARD
    runs.run(1, runs.flags(inputs, run, *flags, *runs.BEMA))
    assert "not the base model" in refusal(run)
    result, _ = averaged(run, out, "--update_after=2")
    assert_close(result, runs.weights(run / "bema"), atol=1e-6)
    assert (out / "adapter_model.safetensors").is_file()
    configs = [json.loads((f / "adapter_config.json").read_text()) for f in (out, run / "bema")]
    assert configs[0] == configs[1]
