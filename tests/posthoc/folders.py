"""Checkpoints written by the safetensors library, and the command run on them."""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from scale_bema.cli.main import main
from tests import oracle


def write(folder, tensors, *, sharded=False, stem="model"):
    folder.mkdir(parents=True)
    if not sharded:
        save_file(tensors, folder / f"{stem}.safetensors")
        return folder
    homes = {
        key: f"model-{number:05d}-of-{len(tensors):05d}.safetensors"
        for number, key in enumerate(tensors, start=1)
    }
    for key, name in homes.items():
        save_file({key: tensors[key]}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def random_run(root, steps, dtype=torch.float32, **how):
    """Returns the weights at every step, of which only `steps` are saved."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"a": (7, 3), "b": (5,), "scalar": (), "empty": (0, 2)}
    trajectory = [
        {key: torch.randn(shape, generator=generator).to(dtype) for key, shape in shapes.items()}
        for _ in range(max(steps) + 1)
    ]
    for step in steps:
        write(root / f"checkpoint-{step}", trajectory[step], **how)
    return trajectory


def weights(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def record(folder):
    return json.loads((folder / "scale_bema.json").read_text())


def command(root, out, *flags):
    """The exit status and what went to stderr. `root` may be a list of folders."""
    inputs = root if isinstance(root, list) else [root]
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(
            ["average", *map(str, [*inputs, "--output_dir", out, "--method=bema", *flags])]
        )
    return status, errors.getvalue()


def average(root, out, *flags, **settings):
    status, errors = command(root, out, *flags, *(f"--{k}={v}" for k, v in settings.items()))
    assert status == 0, errors
    return weights(out)


def refusal(root, *flags):
    before = set(root.parent.iterdir())
    status, errors = command(root, root.parent / "refused", *flags)
    assert status == 2
    assert set(root.parent.iterdir()) == before
    return errors.partition("error: ")[2]


def export(checkpoint, out, *flags):
    """The exit status and what went to stderr."""
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(["export", *map(str, [checkpoint, "--output_dir", out, *flags])])
    return status, errors.getvalue()


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def assert_exports(checkpoint, wanted, *flags, atol=0, same_files=True):
    """`scale-bema export` writes the folder `wanted`, and leaves the checkpoint as it is."""
    before = files_in(checkpoint)
    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        status, said = export(checkpoint, out, *flags)
        assert status == 0, said
        torch.testing.assert_close(weights(out), weights(wanted), rtol=0, atol=atol)
        assert record(out) == {k: v for k, v in record(wanted).items() if k != "verdict"}
        if same_files:
            assert settings(out) == settings(wanted)
    assert files_in(checkpoint) == before
    return said


def settings(folder):
    """The names of the files, and the content of those in JSON."""
    files = (file for file in folder.iterdir() if file.name != "scale_bema.json")
    return {f.name: f.suffix == ".json" and json.loads(f.read_text()) for f in files}


def as_the_last_release_saved():
    """Its states do not describe the export."""
    return patch("scale_bema.posthoc.stored.StoredState.plan", None)


def expected(trajectory, **settings):
    arrays = [{key: value.double().numpy() for key, value in step.items()} for step in trajectory]
    return oracle.average(arrays, **settings)


def assert_close(actual, wanted, atol=3e-6):
    assert actual.keys() == wanted.keys()
    for key, value in actual.items():
        np.testing.assert_allclose(value.double(), wanted[key], rtol=0, atol=atol, err_msg=key)
