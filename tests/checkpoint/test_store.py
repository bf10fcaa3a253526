"""The store: what any ranks wrote in any boxes comes back in any other boxes."""

import base64
import io
import json
import os
import random
import resource
import sys
import zlib
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from scale_bema.checkpoint import store, tensor_file
from scale_bema.checkpoint.store import rank_file, reader
from scale_bema.checkpoint.store.reader import PendingLoad
from scale_bema.errors import UnsupportedError
from scale_bema.sharding.shard import LazyShard, Shard
from tests.engines.torch.jobs import PRELOAD
from tests.ranks import run_ranks

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
SHAPES = ((), (0, 3), (1,), (7,), (5, 6), (5, 6), (3, 1, 4), (4, 3, 5), (450, 333))
GROUPS = ("theta0", "ema")
WRITERS = 5


def model(seed):
    """Whole tensors by group and name. Neither is in the order in which a file holds them."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    specs = {f"{rng.choice('aZé')}.{n}": (s, rng.choice(DTYPES)) for n, s in enumerate(SHAPES)}
    return {
        (group, key): torch.randint(200, shape, generator=generator).to(dtype)
        for group in GROUPS
        for key, (shape, dtype) in specs.items()
    }


def regions(rng, shape):
    """Random boxes that make up a tensor. Some are empty."""
    boxes = [tuple(slice(0, length) for length in shape)]
    for _ in range(rng.randrange(8) if shape else 0):
        box, dim = boxes.pop(rng.randrange(len(boxes))), rng.randrange(len(shape))
        cut = rng.randint(box[dim].start, box[dim].stop)
        halves = slice(box[dim].start, cut), slice(cut, box[dim].stop)
        boxes += [(*box[:dim], half, *box[dim + 1 :]) for half in halves]
    return boxes


def shard_of(key, whole, region, owned=True):
    offset, size = tuple(run.start for run in region), tuple(whole[region].shape)
    return Shard(key, tuple(whole.shape), offset, size, owned=owned)


def write(folder, seed, rank=0, size=1):
    rng, groups = random.Random(seed), {group: [] for group in (*GROUPS, "empty")}
    for (group, key), whole in model(seed).items():
        for region in regions(rng, whole.shape):
            shard = shard_of(key, whole, region, owned=rng.randrange(size) == rank)
            groups[group].append(LazyShard.of(shard, whole[region]))
    store.write(folder, "test", groups, {"seed": seed})


def assert_loads(folder, seed):
    rng, saved = random.Random(-seed - 1), store.Store(folder, "test")
    assert saved.meta == {"seed": seed} and saved.tensors["empty"] == {}
    load, targets, expected = PendingLoad(saved), {group: [] for group in GROUPS}, []
    for (group, key), whole in model(seed).items():
        for region in regions(rng, whole.shape):
            part = saved.whole(group, key, verify_now=False).read(region)
            assert part.dtype == whole.dtype and torch.equal(part, whole[region])
            local = torch.ones(part.shape, dtype=rng.choice([whole.dtype, torch.float64]))
            if local.ndim == 2 and rng.random() < 0.3:
                local = local.T.contiguous().T
            targets[group].append((shard_of(key, whole, region), local))
            expected.append((local, whole[region]))
    for group, pairs in targets.items():
        load.check(group, pairs)
    load.apply()
    assert all(torch.equal(local, values.to(local.dtype)) for local, values in expected)


def assert_as_documented(folder, seed):
    """A reader made from docs/development.md, of json, zlib and safetensors."""
    manifest, tensors = json.loads((folder / "manifest.json").read_text()), model(seed)
    assert manifest.pop("crc32") == zlib.crc32(json.dumps(manifest).encode())
    for stem, checksum in manifest["files"].items():
        index, data = json.loads((folder / f"{stem}.json").read_text()), b""
        assert index.pop("crc32") == checksum == zlib.crc32(json.dumps(index).encode())
        stored, checksums = load_file(folder / f"{stem}.safetensors"), []
        for group, key in sorted(tensors):
            layout = manifest["layouts"][manifest["tensors"][group][key]]
            ndim = len(layout["shape"])
            for rank, *box in np.reshape(layout["pieces"], (-1, 1 + 2 * ndim)).tolist():
                if rank == int(stem.removeprefix("rank-")):
                    piece = stored.pop(f"{group}/{key}@{','.join(map(str, box[:ndim]))}")
                    region = tuple(
                        slice(a, a + n) for a, n in zip(box[:ndim], box[ndim:], strict=True)
                    )
                    assert torch.equal(piece, tensors[group, key][region])
                    raw = piece.flatten().view(torch.uint8).numpy().tobytes()
                    checksums += [zlib.crc32(raw[a : a + 2**18]) for a in range(0, len(raw), 2**18)]
                    data += raw
        content, (length, header_checksum) = (
            (folder / f"{stem}.safetensors").read_bytes(),
            index["header"],
        )
        assert not stored and content[length:] == data and len(content) == index["bytes"]
        assert zlib.crc32(content[:length]) == header_checksum
        assert np.frombuffer(base64.b64decode(index["checksums"]), "<u4").tolist() == checksums


@pytest.mark.parametrize("seed", range(10))
def test_one_rank_reads_other_boxes_than_it_wrote(seed, tmp_path, monkeypatch):
    if seed % 2:  # blocks that straddle spans, and rows that are too long to read whole
        monkeypatch.setattr(tensor_file, "BLOCK_BYTES", 100_000)
        monkeypatch.setattr(reader, "_SCRATCH_BYTES", 24)
    write(tmp_path, seed)
    assert_as_documented(tmp_path, seed)
    assert_loads(tmp_path, seed)


def _rows(layers):
    rank, shape = dist.get_rank(), (WRITERS, 2)
    shards = (Shard(f"layer.{n}", shape, (rank, 0), (1, 2)) for n in range(layers))
    return [LazyShard.of(shard, torch.full((1, 2), float(rank))) for shard in shards]


def _write_all(folder):
    for seed in range(10):
        write(folder / str(seed), seed, dist.get_rank(), WRITERS)
    store.write(folder / "layers", "test", dict.fromkeys(GROUPS, _rows(40)), None)
    with pytest.raises(UnsupportedError, match=r"hold 8 elements of layer\.0"):
        store.write(folder / "holes", "test", {"ema": _rows(dist.get_rank() != 3)}, None)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    run_ranks(WRITERS, _write_all, folder, preload=PRELOAD)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_one_rank_reads_what_several_wrote(seed, written):
    assert_as_documented(written / str(seed), seed)
    assert_loads(written / str(seed), seed)


@pytest.mark.slow
def test_tensors_that_are_split_alike_share_a_layout(written):
    assert len(json.loads((written / "layers/manifest.json").read_text())["layouts"]) == 1


@pytest.mark.slow
def test_a_tensor_with_a_hole_is_refused_before_anything_is_written(written):
    assert not (written / "holes").exists()


@pytest.mark.slow
def test_a_rank_reads_only_the_files_that_hold_its_elements(written, tmp_path):
    for name in ("manifest.json", "rank-00003.json", "rank-00003.safetensors"):
        (tmp_path / name).symlink_to(written / "layers" / name)
    row = Shard("layer.7", (WRITERS, 2), (3, 0), (1, 2))
    assert store.Store(tmp_path, "test").pieces("ema", row)[0].read(()).tolist() == [[3, 3]]


def held(folder):
    """How many of the folder's files this process has open."""
    return sum(str(folder) in os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))


def read_all_under_ulimit(folder, hard_limit_too):
    """The most opens of one data file, and the files held during the reads and after them."""
    # As if other stores had already taken all that the limit allows.
    soft, hard = 400, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    others = [io.FileIO(os.devnull) for _ in range(soft // 4)]
    rank_file.OpenFiles._kept.update(others)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, soft if hard_limit_too else hard))
    opened = Counter()
    sys.addaudithook(lambda event, args: event == "open" and opened.update([str(args[0])]))

    saved = store.Store(folder, "test")
    tensors = [saved.whole(group, key) for group in GROUPS for key in saved.tensors[group]]
    assert all(each.read(()).tolist() == [[r, r] for r in range(WRITERS)] for each in tensors)
    during = held(folder)
    del tensors
    most = max(count for path, count in opened.items() if path.endswith(".safetensors"))
    return most, during, held(folder)


@pytest.mark.slow
@pytest.mark.parametrize("hard_limit_too", [False, True])
def test_files_stay_open_as_far_as_the_hard_ulimit_allows(hard_limit_too, written):
    [(opens, during, after)] = run_ranks(
        1, read_all_under_ulimit, written / "layers", hard_limit_too, preload=PRELOAD
    )
    assert (opens > 1, during, after) == (hard_limit_too, 0 if hard_limit_too else WRITERS, 0)
