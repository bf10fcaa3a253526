"""Recording which checkpoint a DeepSpeed engine loads, so that a later `attach` finds its state.

The engine keeps no such record, so `import scale_bema` wraps its `load_checkpoint`. This module is
outside `engines.deepspeed` because it must not import DeepSpeed: it waits until the program does.
"""

import functools
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_ENGINE = "deepspeed.runtime.engine"


def start_recording() -> None:
    """Record every load from now on, whether or not DeepSpeed has been imported yet."""
    if _ENGINE in sys.modules:
        _record_loads(sys.modules[_ENGINE].DeepSpeedEngine)
    else:
        sys.meta_path.insert(0, _AfterImport())


def loaded_folder(engine: Any) -> Path | None:
    """The tag's folder, if the engine has loaded one and made no step since."""
    folder, step = vars(engine).get("_scale_bema_loaded", (None, None))
    return folder if step == engine.global_steps else None


def _record_loads(engine_class: Any) -> None:
    load = engine_class.load_checkpoint

    @functools.wraps(load)
    def load_checkpoint(engine: Any, *args: Any, **kwargs: Any) -> Any:
        file, client_state = load(engine, *args, **kwargs)
        if file is not None:
            engine._scale_bema_loaded = Path(file).absolute().parent, engine.global_steps
        return file, client_state

    engine_class.load_checkpoint = load_checkpoint


class _AfterImport:
    """An import hook that wraps the engine's class as soon as its module has run."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _ENGINE:
            return None
        sys.meta_path.remove(self)  # so that the usual finders do the finding
        spec: Any = find_spec(name)
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            _record_loads(module.DeepSpeedEngine)

        spec.loader.exec_module = exec_module
        return spec
