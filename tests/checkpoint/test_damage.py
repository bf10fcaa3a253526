"""Damage, and nothing else, raises `DamagedCheckpointError`: the trainer then sets it aside."""

import errno
import json
import os
import shutil
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from scale_bema import BEMAConfig, attach
from scale_bema.checkpoint import integrity
from scale_bema.checkpoint.store import Store
from scale_bema.errors import CheckpointError, DamagedCheckpointError
from scale_bema.hook.saved_state import KIND
from tests import SAMPLES, oracle
from tests.averaging.scripted import scripted
from tests.compatibility.test_stored_averages import TRAJECTORY
from tests.contract.suite import arrays, assert_close
from tests.engines.torch.jobs import PRELOAD
from tests.ranks import run_ranks

VERSIONS = (1, 2)
FILES = ("manifest.json", "rank-00002.json", "rank-00002.safetensors")


def rewritten(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def flipped(position):
    return rewritten(lambda b: b[:position] + bytes([b[position] ^ 1]) + b[position:][1:])


DAMAGE = {
    "missing": Path.unlink,
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "a broken link": lambda path: (path.unlink(), path.symlink_to("gone")),
    "empty": rewritten(lambda b: b""),
    "cut": rewritten(lambda b: b[:-1]),
    "longer": rewritten(lambda b: b + b"x"),
    "zeros": rewritten(lambda b: bytes(len(b))),
    "not text": rewritten(lambda b: b"\xff" * len(b)),
    "other JSON": rewritten(lambda b: b"[]"),
    "an early bit": flipped(20),
    "a late bit": flipped(-3),
    "another rank's": lambda path: shutil.copy(path.with_stem("rank-00001"), path),
}


def sample(version, folder):
    return shutil.copytree(SAMPLES / f"average-v{version}", folder)


@pytest.fixture(params=VERSIONS)
def state(request, tmp_path):
    return sample(request.param, tmp_path / "state")


def load(state):
    scripted(*TRAJECTORY[-1].values(), update_freq=2)[2].load(state)


def refusal(kind, work, *args):
    with pytest.raises(CheckpointError) as error:
        work(*args)
    assert error.type is kind, error.value
    return str(error.value)


def edit(state, change):
    """Call `change(manifest, first_index)`, and store both with valid checksums."""
    manifest, _ = integrity.read_json(state / "manifest.json")
    index, _ = integrity.read_json(state / "rank-00000.json")
    files = manifest["files"]
    change(manifest, index)
    files["rank-00000"] = integrity.write_json(state / "rank-00000.json", index)
    integrity.write_json(state / "manifest.json", manifest)


@pytest.mark.parametrize("name", FILES)
def test_any_damage_to_any_file_is_damage(name, state):
    for kind, harm in DAMAGE.items():
        copy = shutil.copytree(state, state.with_name(kind))
        harm(copy / name)
        assert str(copy) in refusal(DamagedCheckpointError, load, copy), kind


def test_a_store_that_is_gone_or_a_file_is_damage(tmp_path):
    assert "missing" in refusal(DamagedCheckpointError, load, tmp_path / "state")
    (tmp_path / "state").touch()
    assert "missing" in refusal(DamagedCheckpointError, load, tmp_path / "state")


def test_json_that_a_tool_has_indented_is_not(state):
    for path in state.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2) + "\n"
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    load(state)


def test_a_later_version_or_another_kind_of_store_is_not(state):
    edit(state, lambda manifest, _: manifest.update(version=3, tensors=None))
    assert "format version 3" in refusal(CheckpointError, load, state)
    edit(state, lambda manifest, _: manifest.update(format="reference"))
    assert "holds a reference" in refusal(CheckpointError, load, state)


def failing(call, name, code):
    def fail(path, *args, **options):
        file = Path(f"/proc/self/fd/{path}").readlink() if isinstance(path, int) else Path(path)
        if file.name == name:
            raise OSError(code, os.strerror(code))
        return call(path, *args, **options)

    return fail


@pytest.mark.parametrize("code", ["EACCES", "EIO", "ESTALE", "EMFILE", "EBADF"])
def test_a_failure_of_the_file_system_is_not(code, state, monkeypatch):
    number = getattr(errno, code)
    calls = [(Path, call, name) for call in ("stat", "open") for name in FILES[:3]]
    calls += [(os, "preadv", FILES[2])]
    for owner, call, name in calls:
        with monkeypatch.context() as patch:
            patch.setattr(owner, call, failing(getattr(owner, call), name, number))
            assert os.strerror(number) in refusal(CheckpointError, load, state)


def test_without_verifying_now_a_lost_file_shows_at_once_and_a_bad_value_when_read(state):
    whole = partial(Store.whole, group="theta0", key="0", verify_now=False)
    DAMAGE["a late bit"](state / FILES[2])
    tensor = whole(Store(state, KIND))
    assert tensor.read((slice(0, 1),)).tolist() == TRAJECTORY[0]["0"][:1]
    assert "the values of 0" in refusal(DamagedCheckpointError, tensor.read, (slice(3, 4),))
    DAMAGE["cut"](state / FILES[2])
    assert "truncated" in refusal(DamagedCheckpointError, whole, Store(state, KIND))


def test_a_file_that_is_cut_after_its_check_is_damage(state):
    tensor = Store(state, KIND).whole("theta0", "0")
    DAMAGE["empty"](state / FILES[2])
    assert "cut short" in refusal(DamagedCheckpointError, tensor.read, ())


SHAPES = ([-4, 5], [4.5, 5], [2**62, 5], [2**20, 2**20], [2, 5], [20], 7)
IMPOSSIBLE = [
    *((1, "manifest/tensors/ema/0/shape", shape) for shape in SHAPES),
    *((1, "index/pieces/0/2", offset) for offset in ([-1, 0], [4, 0], [0.5, 0], [0])),
    *((1, "index/pieces/0/3", size) for size in ([-1, -5], [1, 2**40], [1.0, 5])),
    *((1, "index/pieces/0/4", position) for position in (-1, 2**70, 0.5)),
    (1, "index/pieces/0/5", []),
    (1, "manifest/files", {}),
    *((2, "manifest/layouts/0/shape", shape) for shape in SHAPES),
    *((2, "manifest/layouts/0/pieces/0", rank) for rank in (-1, 1, 2**70, 0.5)),
    *((2, "manifest/layouts/0/pieces/1", offset) for offset in (-1, 4, 2**63 - 1)),
    *((2, "manifest/layouts/0/pieces/3", size) for size in (-1, 0, 2, 2**62)),
    *((2, "manifest/tensors/ema/0", layout) for layout in (-1, 1, 99, None)),
    *((2, "index/checksums", text) for text in ("", "AAAA", None)),
    *((2, "index/header", header) for header in ([-1, 0], [8, 0], [2**70, 0], [])),
    (2, "manifest/files", {}),
    *((version, "manifest/version", value) for version in VERSIONS for value in (0, "2", None)),
]


@pytest.mark.parametrize(("version", "where", "value"), IMPOSSIBLE, ids=str)
def test_impossible_entries_with_valid_checksums_are_damage(version, where, value, tmp_path):
    def change(manifest, index):
        *parents, last = where.split("/")
        entry = {"manifest": manifest, "index": index}
        for step in parents:
            entry = entry[int(step) if isinstance(entry, list) else step]
        entry[int(last) if isinstance(entry, list) else last] = value

    edit(sample(version, tmp_path / "state"), change)
    with pytest.raises(DamagedCheckpointError, match=r"not a valid store|incomplete"):
        Store(tmp_path / "state", KIND).whole("ema", "0").read(())


def _load_each(folders):
    """For each folder, the class of the error, or else the average."""
    from torch.distributed.fsdp import fully_shard

    warnings.simplefilter("ignore")
    model = torch.nn.Module()
    for key, values in TRAJECTORY[-1].items():
        model.register_parameter(key, torch.nn.Parameter(torch.tensor(values)))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    bema = attach(
        model, BEMAConfig(2, method="bema"), optimizer=torch.optim.SGD(model.parameters())
    )
    outcomes = []
    for folder in folders:
        with pytest.MonkeyPatch.context() as patch:
            if folder.name.startswith("unreadable") and dist.get_rank() == 1:
                patch.setattr(os, "preadv", failing(os.preadv, FILES[2], errno.EIO))
            try:
                bema.load(folder)
                outcomes.append(arrays(dict(bema.named_tensors())))
            except CheckpointError as error:
                outcomes.append(type(error))
    return outcomes


@pytest.mark.slow
def test_all_ranks_agree_though_only_one_reads_the_file(tmp_path):
    damaged = []
    for version in VERSIONS:
        for name in FILES:
            for kind, harm in DAMAGE.items():
                damaged.append(sample(version, tmp_path / f"{version} {name} {kind}"))
                harm(damaged[-1] / name)
    others = [sample(v, tmp_path / f"{n}{v}") for n in ("unreadable", "good") for v in VERSIONS]
    for *errors, first, second in run_ranks(2, _load_each, damaged + others, preload=PRELOAD):
        expected = dict.fromkeys(damaged, DamagedCheckpointError)
        expected |= dict.fromkeys(others[:2], CheckpointError)
        assert dict(zip(expected, errors, strict=True)) == expected
        for average in (first, second):
            assert_close(average, oracle.average(TRAJECTORY, update_freq=2))
