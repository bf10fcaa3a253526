"""The checkpoints of scale_bema's trainer, against the same training in plain torch."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from tests import SAMPLES
from tests.engines.deepspeed.launch import on_ranks
from tests.engines.megatron.launch import launch
from tests.posthoc.folders import assert_close, average, command, record, refusal, weights
from tests.posthoc.sharded import averaged, loaded
from tests.train.backends.megatron import runs
from tests.train.runs import export

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    root = tmp_path_factory.mktemp("training")
    model, data = runs.write_model(root / "model", num_hidden_layers=2), runs.write_data(root)
    return model, data, runs.plain_torch(model, data)["standard"]


@pytest.mark.parametrize(("engine", "start"), [("deepspeed", on_ranks), ("megatron", launch)])
def test_a_run_that_changed_its_world_size(training, engine, start, tmp_path):
    model, data, wanted = training
    for world_size, steps in ((2, 2), (1, 4)):
        settings = {"steps": steps, "save_every": 2, "keep_checkpoints": 2}
        start(world_size, runs.train, runs.flags(model, data, tmp_path / "run", engine, **settings))
    result, said = averaged(tmp_path / "run", tmp_path / "out")
    assert f"θ₀ is {model}" in said
    assert_close(result, wanted, atol=2e-5)
    assert_close(
        result, weights(export(tmp_path / "run", tmp_path / "own", "--weights=standard")), atol=1e-6
    )
    assert loaded(tmp_path / "out") and AutoTokenizer.from_pretrained(tmp_path / "out")


def test_a_checkpoint_of_the_first_release(tmp_path):
    run = shutil.copytree(SAMPLES / "chat-run-v1/run", tmp_path / "run")
    result = average(run, tmp_path / "out", method="mean")
    initial = weights(SAMPLES / "chat-run-v1/model")
    assert result.keys() == initial.keys()
    assert not any(torch.equal(result[key], initial[key]) for key in result)
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "llama"

    assert "would pass for a checkpoint" in command(run, run / "checkpoints/step-00000009")[1]
    (file := next(run.glob("checkpoints/*/state/*.safetensors"))).unlink()
    assert f"{file} is missing" in refusal(run, "--method=mean")


def test_checkpoints_that_were_set_aside_are_never_averaged(tmp_path):
    checkpoints = shutil.copytree(SAMPLES / "chat-run-v1/run", tmp_path / "run") / "checkpoints"
    (good,) = checkpoints.iterdir()
    aside = shutil.copytree(good, checkpoints / "damaged/step-00000099")
    for n, inputs in enumerate([tmp_path / "run", checkpoints, [aside.parent, good]]):
        average(inputs, tmp_path / f"out{n}", method="mean")
        assert record(tmp_path / f"out{n}")["checkpoints"] == [int(good.name[5:])]
    for inputs in (aside.parent, [good, aside]):
        assert "was set aside as damaged" in command(inputs, tmp_path / "refused")[1]
