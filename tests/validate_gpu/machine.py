"""Makes the kit importable without changing the machine, and finds out what the machine has."""

import json
import os
import platform
import site
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from tests import ROOT
from tests.validate_gpu.processes import Runner

_REPORTED = "torch triton transformers accelerate deepspeed megatron-core trl numpy pytest"
# What the checks and the kit's packages import, and torch and Transformers do not bring.
_NEEDED = """
    charset-normalizer einops hypothesis jaxtyping matplotlib msgpack ninja pandas peft py-cpuinfo
    pyarrow requests tensorboard xxhash
"""

_PROBE = """
import json, os, pathlib, sys, torch
if not torch.cuda.is_available():
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "a CPU build"
    sys.exit(f"torch {torch.__version__}, {build}, sees no GPU.")
torch.ones(1, device="cuda").sum().item()  # fails if this torch has no code for the card
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
found = {
    "cards": [f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards],
    "cuda": torch.version.cuda,
    "pretend": bool(os.environ.get("PRETEND_GPUS")),
}
pathlib.Path(sys.argv[1]).write_text(json.dumps(found))
"""


class NotReady(Exception):
    """The machine lacks something that the run needs."""


def environment(scratch: Path) -> dict[str, str]:
    """The kit goes before the machine's packages, and every cache goes into `scratch`."""

    def before(name: str, *folders: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    return os.environ | {
        "PYTHONPATH": before("PYTHONPATH", ROOT, scratch / "kit"),
        "PATH": before("PATH", scratch / "kit/bin", Path(sys.executable).parent),
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "XDG_CACHE_HOME": str(scratch / "cache"),
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONUSERBASE": site.getuserbase(),  # which would move with HOME
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "SCALE_BEMA_TEST_GPU": "1",
    }


def install_kit(kit: Path, runner: Runner) -> None:
    if not (wheels := sorted(kit.absolute().glob("*.whl"))):
        raise NotReady(
            f"There are no wheels in {kit}. Run `{_kit_command()}` on a machine with a network, "
            f"and copy that folder here."
        )
    pip = [sys.executable, "-EBm", "pip", "--isolated", "install", "--quiet", "--no-index"]
    target = ["--no-deps", "--no-compile", "--target", runner.scratch / "kit"]
    ended = runner.run([*pip, *target, *wheels])
    if ended.problem:
        raise NotReady(
            f"pip could not unpack {kit} ({ended.problem}). A kit for this machine comes from "
            f"`{_kit_command()}`.\n{ended.output}"
        )


def versions(runner: Runner) -> dict[str, str]:
    """Those worth reporting. Raises if a package is missing."""
    path = [str(runner.scratch / "kit"), *sys.path]
    installed = {
        canonicalize_name(package.name or ""): package.version
        for package in reversed(list(metadata.distributions(path=path)))
    }
    lines = Path(__file__).with_name("kit.txt").read_text().splitlines()
    in_kit = [line for line in lines if line and not line.startswith("#")]
    reported = _REPORTED.split()
    if missing := sorted({*reported, *_NEEDED.split(), *in_kit} - installed.keys()):
        raise NotReady(
            f"Neither {sys.executable} nor the kit has {', '.join(missing)}. Choose another "
            f"Python with `make gpu PYTHON=...`, or add to the kit: "
            f"`{_kit_command()} KIT_EXTRA='{' '.join(missing)}'`."
        )
    return {"Python": platform.python_version()} | {name: installed[name] for name in reported}


def devices(python: Sequence[str], runner: Runner) -> dict[str, Any]:
    """Asked in a process of its own, so that a driver that hangs meets the time limit."""
    with tempfile.NamedTemporaryFile(dir=runner.scratch) as answer:
        ended = runner.run([*python, "-c", _PROBE, answer.name])
        if ended.problem:
            raise NotReady(f"No GPU is usable ({ended.problem}).\n{ended.output}")
        return json.load(answer)


def driver(runner: Runner) -> str:
    query = "nvidia-smi --query-gpu=driver_version --format=csv,noheader"
    ended = runner.run(["sh", "-c", query])
    return "unknown: nvidia-smi failed" if ended.problem else ended.output.partition("\n")[0]


def commit(runner: Runner) -> str:
    ended = runner.run(["sh", "-c", "git describe --always --dirty"])
    return "unknown" if ended.problem else ended.output.strip()


def _kit_command() -> str:
    python = ".".join(platform.python_version_tuple()[:2])
    return f"make gpu-kit KIT_PYTHON={python} KIT_ARCH={platform.machine()}"
