"""Tensors that stay in `torch.save`'s files, against the same operations on the tensors saved."""

import random

import pytest
import torch

from scale_bema.export.weights import torch_file


def some_region(shape, rng):
    return tuple(slice(*sorted(rng.choices(range(n + 1), k=2))) for n in shape)


@pytest.mark.parametrize("seed", range(5))
def test_any_box_of_a_view_in_the_middle_of_a_file(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "file"
    views = []
    for _ in range(30):
        shape = rng.choices(range(1, 7), k=rng.randrange(4))
        dtype = rng.choice([torch.bfloat16, torch.float32, torch.int64])
        whole = torch.arange(torch.Size(shape).numel()).to(dtype).view(shape)
        order = rng.sample(range(len(shape)), len(shape))
        views.append(whole[tuple(slice(rng.randrange(n), n) for n in shape)].permute(order))
    torch.save({"views": views}, path)
    saved = path.read_bytes()
    path.write_bytes(b"before" + saved + b"after")
    for view, on_disk in zip(views, torch_file.load(path, 6, len(saved))["views"], strict=True):
        for region in (some_region(view.shape, rng), tuple(slice(0, n) for n in view.shape)):
            torch.testing.assert_close(on_disk.read(region), view[region], rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(5))
def test_any_parameter_in_the_joined_partitions_of_several_files(seed, tmp_path):
    rng, flat = random.Random(seed), torch.arange(60.0)
    parts = flat.tensor_split(sorted(rng.choices(range(61), k=4)))
    for rank, part in enumerate(parts):
        torch.save(part, tmp_path / f"{rank}")
    joined = torch.cat([torch_file.load(tmp_path / f"{rank}") for rank in range(len(parts))])
    for _ in range(20):
        start, shape = rng.randrange(30), rng.choices(range(1, 6), k=2)
        region = some_region(shape, rng)
        got, wanted = (t.narrow(0, start, shape[0] * shape[1]).view(shape) for t in (joined, flat))
        assert torch.equal(got.read(region), wanted[region])
