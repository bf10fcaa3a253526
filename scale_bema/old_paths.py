"""Keeps the module paths of earlier releases importable."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any

MOVED = {
    "scale_bema.callback": "scale_bema.integrations.transformers",
    "scale_bema.engines.megatron.callback": "scale_bema.integrations.megatron_lm",
}


class _Alias:
    """An import finder and loader. The new module is imported only when its old path is."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def install() -> None:
    sys.meta_path.append(_Alias())
