"""`pip install --no-deps` into an environment that has only torch, numpy and what they require."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from tests import ROOT, oracle
from tests.contract.suite import arrays, assert_close, exported

HOOK_NEEDS = ("torch", "numpy")
SETTINGS = {"update_freq": 2, "lag": 3, "method": "bema"}

PROGRAM = f"""
import os, sys
from importlib.util import find_spec

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import scale_bema

assert scale_bema.__file__.startswith(sys.prefix), scale_bema.__file__
assert not any(map(find_spec, ["safetensors", "transformers", "jaxtyping", "yaml"]))

torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(3, 5), mesh=init_device_mesh("cpu", (2,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
config = scale_bema.BEMAConfig(**{SETTINGS})


def weights():
    return {{name: p.detach().full_tensor().clone() for name, p in model.named_parameters()}}


bema, trajectory = scale_bema.attach(model, config, optimizer=optimizer), [weights()]
for step in range(1, 9):
    model(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    trajectory.append(weights())
    if step == 5:
        bema.save("state")
        bema.detach()
        bema = scale_bema.attach(model, config, optimizer=optimizer)
        bema.load("state")
with bema.swapped():
    torch.save((trajectory, weights()), f"rank{{os.environ['RANK']}}.pt")
bema.export("export")
torch.distributed.destroy_process_group()
"""


def link_with_requirements(name, site_packages):
    """Give the new environment an installed package without downloading it again."""
    package = distribution(name)
    for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (site_packages / entry).exists():
            (site_packages / entry).symlink_to(package.locate_file(entry))
    for needed in map(Requirement, package.requires or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            link_with_requirements(needed.name, site_packages)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]


@pytest.mark.slow
def test_the_hook_updates_swaps_saves_loads_and_exports(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    env, source = tmp_path / "env", tmp_path / "source"
    venv.create(env, symlinks=True)
    for name in HOOK_NEEDS:
        link_with_requirements(name, Path(sysconfig.get_path("purelib", "venv", {"base": env})))

    # A copy, because pip builds inside the source folder.
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "scale_bema", source / "scale_bema", ignore=built)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python, offline = env / "bin/python", ("--no-index", "--no-build-isolation")
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-deps", *offline, ".", cwd=source)

    (tmp_path / "train.py").write_text(PROGRAM)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"
    run(python, *torchrun, "--nproc_per_node=2", "train.py", cwd=tmp_path)
    trajectory, swapped = torch.load(tmp_path / "rank0.pt")
    expected = oracle.average([arrays(weights) for weights in trajectory], **SETTINGS)
    assert_close(arrays(swapped), expected)
    assert_close(arrays(exported(tmp_path / "export")), expected)
