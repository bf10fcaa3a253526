"""Keeps the module paths of earlier releases importable."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any

MOVED = {
    "scale_bema.callback": "scale_bema.integrations.transformers",
    "scale_bema.engines.megatron.callback": "scale_bema.integrations.megatron_lm",
}


class _AliasFinder(MetaPathFinder, Loader):
    """Answers an import of an old path with the new module, which is not loaded until then."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


sys.meta_path.append(_AliasFinder())
