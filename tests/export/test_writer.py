import json

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from scale_bema.checkpoint import tensor_file
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.export.model_format import ModelFormat
from scale_bema.export.record import ExportRecord
from scale_bema.export.writer import export
from scale_bema.sharding.shard import LazyShard, Shard, slice_shards

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool]


def write(folder, tensors, **kwargs):
    pieces = [LazyShard.of(Shard.whole(key, value.shape), value) for key, value in tensors.items()]
    export(folder, pieces, ModelFormat(), ExportRecord("live", 0), **kwargs)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    specs=st.lists(
        st.tuples(st.lists(st.integers(1, 5), max_size=3), st.sampled_from(DTYPES)),
        min_size=1,
        max_size=5,
    ),
    split=st.integers(0, 40),
    limit=st.integers(1, 400),
)
def test_the_library_reads_back_what_was_streamed(specs, split, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "BLOCK_BYTES", 24)
    torch.manual_seed(0)
    tensors = {
        f"t{n}": (3 * torch.randn(shape)).to(dtype) for n, (shape, dtype) in enumerate(specs)
    }
    pieces = [
        LazyShard.of(shard, value.flatten())
        for key, value in tensors.items()
        for begin, end in ((0, split), (split, 999))
        for shard in slice_shards([Shard.whole(key, value.shape)], begin, end, at=begin)
    ]
    export(tmp_path, pieces, ModelFormat(), ExportRecord("live", 0), limit)

    files = {path.name: load_file(path) for path in tmp_path.glob("*.safetensors")}
    found = {key: value for contents in files.values() for key, value in contents.items()}
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert all(len(c) == 1 or sum(v.nbytes for v in c.values()) <= limit for c in files.values())
    index = tmp_path / "model.safetensors.index.json"
    assert index.exists() == (len(files) > 1)
    if index.exists():
        places = {key: name for name, contents in files.items() for key in contents}
        assert json.loads(index.read_text())["weight_map"] == places


def test_pieces_with_a_hole_are_refused(tmp_path):
    pieces = [
        LazyShard.of(shard, torch.ones(6))
        for shard in slice_shards([Shard.whole("w", (2, 3))], 0, 5)
    ]
    with pytest.raises(UnsupportedError, match="5 elements of w"):
        export(tmp_path / "out", pieces, ModelFormat(), ExportRecord("live", 0))
    assert not list(tmp_path.iterdir())


def test_a_second_export_replaces_the_weights_and_keeps_other_files(tmp_path):
    write(tmp_path, {"a": torch.ones(4), "b": torch.ones(4)}, max_file_bytes=16)
    (tmp_path / "README.md").write_text("mine")
    (tmp_path / "curve.png").write_bytes(b"\x89PNG\0")
    write(tmp_path, {"a": torch.zeros(4)})
    names = {"README.md", "model.safetensors", "curve.png", "scale_bema.json"}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["pytorch_model.bin", "model.fp16.safetensors", "q4.gguf", "model.onnx", "weights"]
)
def test_weights_that_were_converted_from_an_export_are_neither_kept_nor_deleted(name, tmp_path):
    write(tmp_path, {"a": torch.ones(4)})
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / name)
    with pytest.raises(InputError, match=f"holds {name}"):
        write(tmp_path, {"a": torch.zeros(4)})
    assert (tmp_path / name).exists() and load_file(tmp_path / "model.safetensors")["a"].all()


def test_someone_elses_model_is_never_replaced(tmp_path):
    save_file({"theirs": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="no earlier export wrote"):
        write(tmp_path, {"a": torch.zeros(4)})
    assert set(load_file(tmp_path / "model.safetensors")) == {"theirs"}
