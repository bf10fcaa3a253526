"""Saved state: it comes back whole, or is refused by name with nothing changed."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from scale_bema.checkpoint import atomic, checksummed_json, tensor_file
from scale_bema.checkpoint.store import SPAN_BYTES, Store
from scale_bema.errors import CheckpointError
from scale_bema.run_folder.average_state import KIND
from scale_bema.sharding.shard import Shard
from tests import SAMPLES, oracle
from tests.averaging.scripted import read, scripted


def trained(steps, shapes=((3, 5), ()), **settings):
    generator = torch.Generator().manual_seed(steps)
    values = [[torch.randn(s, generator=generator) for s in shapes] for _ in range(steps + 1)]
    model, optimizer, bema = scripted(*values[0], **{"update_freq": 1, **settings})
    for weights in values[1:]:
        optimizer.step(weights)
    return model, bema


@pytest.fixture
def state(tmp_path):
    trained(3)[1].save(tmp_path / "state")
    return tmp_path / "state"


def refusal(state, **settings):
    model, bema = trained(2, **settings)
    before = read(model, bema)
    with pytest.raises(CheckpointError) as error:
        bema.load(state)
    assert bema.step == 2
    torch.testing.assert_close(read(model, bema), before, rtol=0, atol=0)
    return str(error.value)


FILES = ["manifest.json", "rank-00000.json", "rank-00000.safetensors"]


@pytest.mark.parametrize("name", FILES)
def test_a_missing_or_truncated_file_is_named(name, state):
    content = (state / name).read_bytes()
    (state / name).write_bytes(content[:-1])
    assert str(state / name) in refusal(state)
    (state / name).unlink()
    assert f"{state / name} is missing" in refusal(state)


@pytest.mark.parametrize("name", FILES)
def test_a_flipped_bit_anywhere_is_named(name, state):
    content = (state / name).read_bytes()
    for position in range(0, len(content), 7):
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 3
        (state / name).write_bytes(damaged)
        assert f"{state / name} is damaged" in refusal(state)


def test_files_of_another_save_are_named(state, tmp_path):
    trained(4)[1].save(tmp_path / "other")
    for name in FILES[1:]:
        shutil.copy(tmp_path / "other" / name, state)
    assert "belongs to another checkpoint" in refusal(state)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shapes": ((5, 3), ())}, "0 has shape (3, 5) there and (5, 3) here"),
        ({"shapes": ((3, 5), (), (2,))}, "another model: it has no 2"),
        ({"shapes": ((3, 5),)}, "another model: it has 1, which this one lacks"),
        ({"ema_power": 0.3}, "ema_power was 0.5 and is now 0.3"),
    ],
)
def test_another_model_or_other_settings_are_named(settings, message, state):
    assert message in refusal(state, **settings)


def test_a_later_format_asks_for_an_upgrade(state):
    manifest, _ = checksummed_json.read(state / "manifest.json")
    checksummed_json.write(state / "manifest.json", {**manifest, "version": 3})
    assert "format version 3" in refusal(state)


@pytest.mark.parametrize(
    ("part", "value"),
    [
        *(("shape", shape) for shape in ([-3, 5], [3.5, 5], [2**62, 5], [2**20, 2**20], [2, 5], 7)),
        *((2, offset) for offset in ([-1, 0], [1, 0], [0.5, 0], [0])),
        *((3, size) for size in ([-3, -5], [3, 2**40], [3.0, 5])),
        *((4, position) for position in (-1, 2**70, 0.5)),
        (5, []),
    ],
    ids=str,
)
def test_impossible_shapes_with_valid_checksums_are_refused(part, value, state):
    """`part` is the manifest's shape, or a place in a piece's entry in the index."""
    manifest, _ = checksummed_json.read(state / "manifest.json")
    index, _ = checksummed_json.read(state / "rank-00000.json")
    piece = next(piece for piece in index["pieces"] if piece[3] == [3, 5])
    group, key = piece[:2]
    (manifest["tensors"][group][key] if part == "shape" else piece)[part] = value
    manifest["files"]["rank-00000"] = checksummed_json.write(state / "rank-00000.json", index)
    checksummed_json.write(state / "manifest.json", manifest)
    with pytest.raises(CheckpointError, match=r"not a valid store|incomplete"):
        Store(state, KIND).whole(group, key)


def test_the_values_are_plain_safetensors(state):
    averages = {"ema/0@0,0", "ema/1@", "theta0/0@0,0", "theta0/1@"}
    assert set(load_file(state / FILES[2])) == averages | {"fingerprint/0@0", "fingerprint/1@0"}


def test_saving_never_deletes_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match=r"notes.txt"):
        trained(1)[1].save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_state_survives_a_kill_between_two_renames(state, monkeypatch):
    """File systems that cannot exchange folders, such as NFS, need two."""
    monkeypatch.setattr(atomic, "_exchange", lambda a, b: False)
    state.rename(state.with_name(".state.previous"))
    state.with_name(".state.partial").mkdir()
    _, bema = trained(1)
    bema.load(state)
    assert bema.step == 3
    trained(5)[1].save(state)
    bema.load(state)
    assert bema.step == 5
    assert list(state.parent.iterdir()) == [state]


def test_the_stored_sample_of_version_1_loads():
    """Written by 3 ZeRO-3 ranks, with the trajectory beside it."""
    trajectory = json.loads((SAMPLES / "average-v1-trajectory.json").read_text())
    model, _, bema = scripted(*trajectory[-1].values(), update_freq=2)
    bema.load(SAMPLES / "average-v1")
    expected = oracle.average(trajectory, update_freq=2)
    for actual, values in zip(read(model, bema), expected.values(), strict=True):
        np.testing.assert_allclose(actual, values, rtol=0, atol=1e-6)


def test_a_rank_verifies_the_spans_that_it_reads_and_no_others(tmp_path, monkeypatch):
    rows = SPAN_BYTES // 4 // 128  # of one span
    monkeypatch.setattr(tensor_file, "BLOCK_BYTES", 100_000)  # blocks that straddle the spans
    trained(1, shapes=((3 * rows + 1, 128),))[1].save(tmp_path / "state")
    with (tmp_path / "state" / FILES[2]).open("r+b") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        file.seek(start + 2 * SPAN_BYTES - 4)  # the last element of the second span
        file.write(b"\0" * 4)

    def open_rows(first, count):
        shard = Shard("0", (3 * rows + 1, 128), (first, 0), (count, 128))
        return Store(tmp_path / "state", KIND).pieces("ema", shard)

    assert open_rows(0, rows) and open_rows(2 * rows, rows + 1)
    for first, count in ((rows - 1, 2), (2 * rows - 1, 1)):
        with pytest.raises(CheckpointError, match="the values of 0"):
            open_rows(first, count)
