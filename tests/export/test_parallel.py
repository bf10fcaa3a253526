"""Exports from four ranks: what they send, who writes, and what a failure leaves."""

import errno
import math
import os
import random
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from scale_bema.checkpoint import tensor_file
from scale_bema.errors import CheckpointError, NonFiniteError
from scale_bema.export.model_format import ModelFormat, format_for
from scale_bema.export.record import ExportRecord
from scale_bema.export.writer import export
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.names import named_tensors
from scale_bema.sharding.shard import LazyShard, Shard, slice_shards
from tests.engines.deepspeed.launch import on_ranks
from tests.export.models import EXPERTS, build
from tests.export.test_merging import adapted

pytestmark = pytest.mark.slow

RANKS = 4
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int16, torch.bool]


def share(tensors, seed=0):
    """This rank's pieces: a flat range of each tensor, or of its left or right columns."""
    choose, mine = random.Random(seed), []
    for key, tensor in tensors.items():
        shape, boxes = tuple(tensor.shape), [(Shard.whole(key, tensor.shape), tensor)]
        if tensor.ndim > 1 and choose.random() < 0.5:
            left, right = tensor.tensor_split(2, dim=-1)
            corner = (0,) * (tensor.ndim - 1)
            boxes = [
                (Shard(key, shape, (*corner, at), tuple(half.shape)), half)
                for at, half in ((0, left), (left.shape[-1], right))
            ]
        for box, values in boxes:
            cuts = [0, *sorted(choose.randint(0, box.numel) for _ in range(RANKS - 1)), box.numel]
            place = choose.sample(range(RANKS), RANKS)[dist.get_rank()]
            begin, end = cuts[place : place + 2]
            local = values.flatten()[begin:end].clone()
            mine += [LazyShard.of(shard, local) for shard in slice_shards([box], begin, end)]
        if not tensor.numel() and dist.get_rank() == 0:
            mine.append(LazyShard.of(Shard.whole(key, shape), tensor))
    return mine


def write(folder, pieces, limit, model_format=None):
    export(Path(folder), pieces, model_format or ModelFormat(), ExportRecord("live", 0), limit)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def loaded(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def eight_tensors():
    torch.manual_seed(0)
    return {f"t{n}": torch.randn(512, 512) for n in range(8)}


def random_layouts(folder):
    for seed in range(25):
        choose = random.Random(seed)
        torch.manual_seed(seed)
        shapes = [choose.choices(range(7), k=choose.randint(0, 3)) for _ in range(1 + seed % 7)]
        tensors = {
            f"t{n}": (9 * torch.randn(shape)).to(choose.choice(DTYPES))
            for n, shape in enumerate(shapes)
        }
        tensor_file.BLOCK_BYTES, limit = choose.choice([40, 200, 10**6]), choose.randint(1, 500)
        write(folder / "together", share(tensors, seed), limit)
        if dist.get_rank() == 0:
            torch.testing.assert_close(loaded(folder / "together"), tensors, rtol=0, atol=0)
            with ranks.use_process_group(ranks.SELF):
                whole = [LazyShard.of(Shard.whole(k, t.shape), t) for k, t in tensors.items()]
                write(folder / "alone", whole, limit)
            assert contents(folder / "together") == contents(folder / "alone")


def test_any_layout_gives_the_files_that_one_process_writes(tmp_path):
    on_ranks(RANKS, random_layouts, tmp_path)


def traffic(folder, mounts):
    """The files that this rank opened to write, and the bytes that the kernel saw it send."""
    home = folder / mounts[dist.get_rank()]
    home.mkdir(exist_ok=True)
    os.chdir(home)
    tensor_file.BLOCK_BYTES = 2**18
    pieces, opened = share(eight_tensors()), []
    sys.addaudithook(lambda event, args: event == "open" and opened.append(args[:2]))
    before = psutil.Process().io_counters().write_chars
    write("out", pieces, 2**20)
    output = psutil.Process().io_counters().write_chars - before
    files = [Path(p).name for p, mode in opened if mode == "w" and str(p).endswith(".safetensors")]
    return files, output - len(files) * 2**20


@pytest.mark.parametrize(
    ("mounts", "files"), [("aaaa", [2, 2, 2, 2]), ("abab", [4, 0, 4, 0]), ("abcd", [8, 0, 0, 0])]
)
def test_ranks_that_share_a_folder_write_and_no_byte_is_sent_twice(mounts, files, tmp_path):
    written, sent = zip(*on_ranks(RANKS, traffic, tmp_path, mounts), strict=True)
    assert [len(names) for names in written] == files
    assert 0.4 < sum(sent) / (8 * 2**20) <= 1
    torch.testing.assert_close(loaded(tmp_path / "a/out"), eight_tensors(), rtol=0, atol=0)
    left = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert {path.parent for path in left} == {tmp_path / "a/out"}
    assert len(left) == 8 + 2


def converted(folder):
    """For each model, the elements that this rank read from its pieces, and those that it holds."""
    tensor_file.BLOCK_BYTES, counts = 2**11, []
    lora = {"merge_adapter": True}
    for name, model, options in [
        ("mixtral", build("mixtral", **EXPERTS), {}),
        ("dora", adapted("dora").float(), lora),
        ("experts", adapted("experts").float(), lora),
    ]:
        read = []

        def counted(piece, read=read):
            return piece._replace(read=lambda at: read.append(piece.read(at)) or read[-1])

        unique = {id(t): (key, t.detach()) for key, t in reversed(named_tensors(model).items())}
        pieces = share(dict(unique.values()))
        write(folder / name, [*map(counted, pieces)], 3000, format_for(model, **options))
        counts.append((sum(t.numel() for t in read), sum(math.prod(p.shard.size) for p in pieces)))
        if dist.get_rank() == 0:
            (model.merge_and_unload() if options else model).save_pretrained(folder / "expected")
            assert len([*(folder / name).glob("*.safetensors")]) > RANKS
            expected = loaded(folder / "expected")
            torch.testing.assert_close(loaded(folder / name), expected, rtol=0, atol=0)
    return counts


def test_tensors_that_are_split_or_merged_across_files_are_still_read_once(tmp_path):
    for counts in on_ranks(RANKS, converted, tmp_path):
        assert all(read == held for read, held in counts), counts


def failures(folder):
    tensor_file.BLOCK_BYTES = 2**18
    tensors = eight_tensors()
    write(folder / "out", share(tensors), 2**20)
    before = contents(folder / "out")

    def assert_fails(pieces, kind, message):
        with pytest.raises(kind, match=message):
            write(folder / "out", pieces, 2**20)
        dist.barrier()
        assert contents(folder / "out") == before
        assert [path.name for path in folder.iterdir()] == ["out"]
        dist.barrier()

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for key in ("t0", "t7"):
        diverged = tensors | {key: tensors[key].index_fill(0, torch.tensor(300), math.nan)}
        assert_fails([*map(assembly.finite, share(diverged))], NonFiniteError, f"{key} holds NaN")
    others = share({key: -tensor for key, tensor in tensors.items()})
    for rank, module, name in (
        (0, tensor_file, "as_bytes"),
        (3, tensor_file, "as_bytes"),
        (2, os, "fsync"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            if dist.get_rank() == rank:
                patch.setattr(module, name, full_disk)
            assert_fails(others, CheckpointError, f"on rank {rank}: OSError.*No space left")
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:  # as on a mount that uploads a file later
            patch.setattr(os, "fsync", lambda descriptor: os.ftruncate(descriptor, 0))
        assert_fails(others, CheckpointError, "Rank 0 sees 0 of the 1,048,")

    write(folder / "out", others, 2**20)
    assert torch.equal(loaded(folder / "out")["t5"], -tensors["t5"])


def test_a_failure_on_any_rank_reaches_all_and_leaves_the_earlier_export(tmp_path):
    on_ranks(RANKS, failures, tmp_path)
