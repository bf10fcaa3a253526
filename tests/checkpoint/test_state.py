"""Saved state: it comes back whole, or is refused by name with nothing changed."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from scale_bema.checkpoint import atomic, tensor_file
from scale_bema.checkpoint.store import Store
from scale_bema.checkpoint.store.rank_file import SPAN_BYTES
from scale_bema.errors import CheckpointError, DamagedCheckpointError
from scale_bema.hook.saved_state import KIND
from scale_bema.sharding.shard import Shard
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


def refusal(state, kind=DamagedCheckpointError, **settings):
    model, bema = trained(2, **settings)
    before = read(model, bema)
    with pytest.raises(CheckpointError) as error:
        bema.load(state)
    assert error.type is kind and bema.step == 2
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
    assert message in refusal(state, CheckpointError, **settings)


def test_the_values_are_plain_safetensors(state):
    averages = {f"{group}/{box}" for group in ("ema", "theta0", "power") for box in ("0@0,0", "1@")}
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
