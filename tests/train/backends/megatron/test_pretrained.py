"""Reading slices of Hugging Face weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from scale_bema.errors import CheckpointError, InputError
from scale_bema.sharding.shard import Shard
from scale_bema.train.backends.megatron.model import load_pretrained
from tests.engines.megatron.launch import launch
from tests.train.backends.megatron import runs

WHOLE = torch.arange(24.0).view(4, 6)


def read(folder, key="a", shape=(4, 6), tied=False):
    local = torch.zeros(8)
    load_pretrained([(Shard(key, shape, (1, 2), (2, 3), start=2), local)], str(folder), tied=tied)
    return local.tolist()


def write_split(folder):
    files = {"a": "one.safetensors", "b": "absent.safetensors", "lm_head.weight": "one.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    save_file({"a": WHOLE.bfloat16(), "lm_head.weight": WHOLE}, folder / "one.safetensors")


def test_a_box_is_read_without_opening_other_files(tmp_path):
    write_split(tmp_path)
    assert read(tmp_path) == [0, 0, 8, 9, 10, 14, 15, 16]
    assert read(tmp_path, "model.embed_tokens.weight", tied=True) == read(tmp_path)


def test_faults_in_the_files_are_named(tmp_path):
    with pytest.raises(InputError, match=r"neither model\.safetensors"):
        read(tmp_path)
    write_split(tmp_path)
    with pytest.raises(CheckpointError, match=r"absent\.safetensors"):
        read(tmp_path, "b")
    with pytest.raises(InputError, match=r"have no model\.embed_tokens\.weight"):
        read(tmp_path, "model.embed_tokens.weight")
    with pytest.raises(InputError, match=r"a has shape \(4, 6\) .* gives \(4, 8\)"):
        read(tmp_path, shape=(4, 8))
    file = tmp_path / "one.safetensors"
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(CheckpointError, match=r"one\.safetensors is incomplete"):
        read(tmp_path)


def _fails(argv, complaint):
    with pytest.raises(InputError, match=complaint):
        runs.train(argv)


@pytest.mark.slow
def test_a_tensor_that_one_stage_lacks_stops_all_ranks(llama, data, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    tensors = load_file(llama / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, source / "model.safetensors")
    argv = runs.flags(source, data, tmp_path / "run", pipeline_model_parallel_size=2)
    launch(2, _fails, argv, r"have no model\.norm\.weight")
