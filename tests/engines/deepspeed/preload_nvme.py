"""Imported once by the parent of the ranks that offload to NVMe. Builds DeepSpeed's I/O code."""

import os
import shutil
from pathlib import Path

import deepspeed
from deepspeed.ops.op_builder import AsyncIOBuilder
from torch.utils import cpp_extension

import tests.engines.deepspeed.preload  # noqa: F401

SOURCES = Path(deepspeed.__file__).resolve().parent / "ops/csrc"
# A folder for each release, or they would overwrite each other's builds.
FOLDER = Path(cpp_extension.get_default_build_root(), f"deepspeed-{deepspeed.__version__}")
FOLDER.mkdir(parents=True, exist_ok=True)
os.environ["TORCH_EXTENSIONS_DIR"] = str(FOLDER)
load = cpp_extension.load


def load_in_one_unit(name, sources, extra_include_paths, **options):
    """Join the files that use torch, since each would take half a minute to parse its headers."""
    unit, sources = FOLDER / f"{name}.cpp", [copied(path) for path in sources]
    apart = [path for path in sources if "/common/" in path]
    if not unit.exists():
        shutil.copytree(SOURCES, FOLDER / "csrc", dirs_exist_ok=True)
        for header in FOLDER.glob("csrc/**/*.h"):
            header.write_bytes(b"#pragma once\n" + header.read_bytes())
        unit.write_text("".join(f'#include "{path}"\n' for path in sources if path not in apart))
    includes = [copied(path) for path in extra_include_paths]
    return load(name, [str(unit), *apart], extra_include_paths=includes, **options)


def copied(path):
    return str(FOLDER / "csrc" / Path(path).resolve().relative_to(SOURCES))


cpp_extension.load = load_in_one_unit
AsyncIOBuilder().load()
