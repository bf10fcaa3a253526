"""Say which versions, devices, engines and kernels work here, and how to fix those that do not.

Exits with 1 if something is broken. An optional part that is merely absent is no failure.
"""

import json
import platform
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Literal, NamedTuple

from packaging.requirements import Requirement

from scale_bema.cli.flags import Parser

TIMEOUT_SECONDS = 300
_FINDINGS_PREFIX = "\nscale-bema findings: "
"""Starts the line of findings in a check's output, where engines print too."""


class Finding(NamedTuple):
    status: Literal["ok", "absent", "broken"]
    subject: str
    detail: str
    remedy: str = ""


class Check(NamedTuple):
    run: Callable[[], Iterator[Finding]]
    remedy: str
    """The advice to print if the check itself raises, crashes or hangs."""


def main(argv: list[str]) -> int:
    parser = Parser(prog="scale-bema doctor", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"only these: {', '.join(CHECKS)}")
    parts = parser.parse_args(argv).parts or list(CHECKS)
    if unknown := [part for part in parts if part not in CHECKS]:
        parser.error(f"there is no part {unknown[0]!r}. The parts are {', '.join(CHECKS)}")
    broken = False
    with ThreadPoolExecutor(4) as pool:
        for findings in pool.map(_check_in_subprocess, dict.fromkeys(parts)):
            for status, subject, detail, remedy in findings:
                print(f"{status:<8}{subject:<12}{_one_line(detail)}", flush=True)
                if remedy:
                    print(f"{'':<20}-> {remedy}")
                broken |= status == "broken"
    return int(broken)


def _check_in_subprocess(part: str) -> list[Finding]:
    """A bad driver or a mismatched library may crash or hang the process that loads it."""
    command = [sys.executable, "-P", "-m", __name__, part]  # This runs `_print_findings`.
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        problem = f"no answer within {TIMEOUT_SECONDS} s"
    else:
        _, marked, answer = done.stdout.rpartition(_FINDINGS_PREFIX)
        if marked:
            return [Finding(*finding) for finding in json.loads(answer.partition("\n")[0])]
        if done.returncode < 0:
            problem = f"the check crashed: {signal.strsignal(-done.returncode)}"
        else:
            last = done.stderr.strip().rpartition("\n")[2]
            problem = f"the check ended with status {done.returncode}: {last}"
    return [Finding("broken", part, problem, CHECKS[part].remedy)]


def _print_findings(part: str) -> None:
    findings: list[Finding] = []
    try:
        findings.extend(CHECKS[part].run())  # What it yields before an error is kept.
    except Exception as error:
        detail = f"{type(error).__name__}: {error}"
        findings.append(Finding("broken", part, detail, CHECKS[part].remedy))
    print(_FINDINGS_PREFIX + json.dumps(findings), flush=True)


def _one_line(text: str) -> str:
    """Other libraries' messages may be long, and may hold control characters."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return line if len(line) <= 500 else f"{line[:500]}..."


def _versions() -> Iterator[Finding]:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield Finding("ok", "scale-bema", f"{metadata.version('scale-bema')}, {python}")
    findings = [_package(requirement) for requirement in _requirements()]
    yield Finding("ok", "packages", ", ".join(f.detail for f in findings if f.status == "ok"))
    yield from (f._replace(status="broken") for f in findings if f.status != "ok")


def _requirements(extra: str | None = None) -> list[Requirement]:
    """The requirements of one extra, or else the package's own."""
    declared = map(Requirement, metadata.requires("scale-bema") or [])
    if extra is None:
        return [r for r in declared if not r.marker or r.marker.evaluate({"extra": ""})]
    return [r for r in declared if f'extra == "{extra}"' in str(r.marker)]


def _package(requirement: Requirement) -> Finding:
    name, allowed = requirement.name, requirement.specifier
    remedy = f"pip install '{name}{allowed}'"
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return Finding("absent", "package", f"{name} is not installed", remedy)
    if not allowed.contains(version, prereleases=True):
        return Finding("broken", "package", f"{name} is {version}, outside {allowed}", remedy)
    return Finding("ok", "package", f"{name} {version}")


def _extra(name: str) -> Finding:
    """Checks the first requirement of the extra, which is the package that it is named for."""
    return _package(_requirements(name)[0])._replace(subject=name)


def _devices() -> Iterator[Finding]:
    import torch
    import torch.distributed as dist

    yield Finding("ok", "cpu", f"torch uses {torch.get_num_threads()} thread(s)")
    if not torch.cuda.is_available():
        yield _why_no_gpu(torch.version.cuda)
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        torch.ones(1, device=f"cuda:{index}").sum().item()  # fails if torch has no kernels for it
        card = torch.cuda.get_device_properties(index)
        detail = f"{card.name}, {card.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"
        yield Finding("ok", f"gpu {index}", detail)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    if dist.is_available() and dist.is_backend_available(backend):
        yield Finding("ok", "collectives", f"torch has {backend}")
    else:
        remedy = "Install a Linux build of torch, which has it."
        yield Finding("broken", "collectives", f"torch was built without {backend}", remedy)


def _why_no_gpu(cuda: str | None) -> Finding:
    cards = _output("nvidia-smi", "--list-gpus").count("UUID: GPU")
    if not cards:
        return Finding("absent", "gpu", "no NVIDIA GPU is visible, so ranks train on the CPU")
    if cuda is None:
        remedy = "Install a CUDA build of torch."
        return Finding("broken", "gpu", f"{cards} GPU(s), and torch is a CPU build", remedy)
    remedy = f"Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {cuda} or later."
    return Finding("broken", "gpu", f"{cards} GPU(s), and torch sees none", remedy)


def _kernels() -> Iterator[Finding]:
    import torch

    from scale_bema.averaging import kernels

    device, emas = "cuda" if torch.cuda.is_available() else "cpu", []
    for dtype in (torch.float32, torch.bfloat16):  # the second takes the fused kernel, if any
        ema, masters = torch.ones(64, device=device), [torch.full((64,), 5.0).to(device, dtype)]
        kernels.update([ema], [masters], 0.0, 0.25, masters)
        emas.append(ema)
    if torch.cat(emas).eq(2).all():
        yield Finding("ok", "kernels", f"an update on {device} gives the right values")
    else:
        remedy = "Set SCALE_BEMA_TRITON=0 to use torch's own operations."
        yield Finding("broken", "kernels", f"an update on {device} gives wrong values", remedy)
    if kernels.library():
        yield Finding("ok", "C kernels", "they are used on a CPU, in ranks that have one thread")
    else:
        remedy = "They need an x86-64 CPU with AVX2, and a C compiler when scale_bema is installed."
        yield Finding("absent", "C kernels", "torch's own operations are used instead", remedy)
    if (reason := kernels.why_not_fused(device)) is None:
        yield Finding("ok", "triton", "the fused kernels are used")
    else:
        remedy = "They need the triton that torch asks for, a C compiler, and SCALE_BEMA_TRITON≠0."
        detail = f"{reason}; torch's own operations are used instead"
        yield Finding("absent", "triton", detail, remedy if device == "cuda" else "")


def _engine(name: str) -> Iterator[Finding]:
    found = _extra(name)
    # Megatron-LM is often a checkout on PYTHONPATH, with no version to look up.
    if found.status == "absent" and name == "megatron" and _has_module("megatron.core"):
        found = Finding("ok", name, "a checkout of megatron.core")
    if found.status != "ok":
        yield found
        return
    import_module(f"scale_bema.train.backends.{name}.backend")
    yield found._replace(detail=f"{found.detail} loads, with its adapter")
    if name == "megatron" and not _has_module("transformer_engine"):
        detail = "no Transformer Engine; the trainer uses plain torch layers"
        remedy = "For faster layers on a GPU: pip install 'transformer_engine[pytorch]'"
        yield Finding("absent", name, detail, remedy)


def _mpi() -> Iterator[Finding]:
    if (found := _extra("mpi")).status != "ok":
        yield found
        return
    import_module("mpi4py").rc.initialize = False  # Outside a launcher, MPI_Init may hang.
    library = import_module("mpi4py.MPI").Get_library_version().partition("\n")[0].strip("\0")
    detail, launcher = f"{found.detail}, with {library}", _output("mpiexec", "--version")
    remedy = "Put that library's mpiexec first on PATH."
    if not launcher:
        yield Finding("absent", "mpi", f"{detail}, but no mpiexec", remedy)
    elif ("Open MPI" in library) != ("Open MPI" in launcher or "OpenRTE" in launcher):
        yield Finding("broken", "mpi", f"{detail}, but mpiexec is another MPI's", remedy)
    else:
        yield found._replace(detail=detail)


def _tools() -> Iterator[Finding]:
    for program, use in (
        ("git", "for the commit and the diffs in code snapshots"),
        ("pdsh", "to reach the machines of a DeepSpeed hostfile"),
    ):
        if path := shutil.which(program):
            yield Finding("ok", program, path)
        else:
            yield Finding("absent", program, "not on PATH", f"Install it {use}.")
    yield _extra("wandb")


def _has_module(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError:  # its parent is missing too
        return False


def _output(*command: str) -> str:
    """All that `command` prints, or nothing if there is no such program."""
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    return done.stdout + done.stderr


_TORCH = "Install a build of torch that suits this machine and its driver."
_ENGINE = "Run `pip check`, and install {} again so that it matches this torch."
CHECKS = {
    "versions": Check(_versions, "Install scale_bema again with pip."),
    "devices": Check(_devices, _TORCH),
    "kernels": Check(_kernels, f"{_TORCH} SCALE_BEMA_TRITON=0 rules Triton out."),
    "deepspeed": Check(
        partial(_engine, "deepspeed"),
        f"{_ENGINE.format('deepspeed')} On a GPU, point CUDA_HOME at a CUDA toolkit.",
    ),
    "megatron": Check(partial(_engine, "megatron"), _ENGINE.format("megatron-core")),
    "mpi": Check(_mpi, "Load your cluster's MPI module, or `pip install mpich`."),
    "tools": Check(_tools, "Install scale_bema again with pip."),
}

if __name__ == "__main__":
    _print_findings(sys.argv[1])
