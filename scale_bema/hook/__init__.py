"""The hook that users hold: `attach`, and the `BEMA` object that it returns.

An optimizer step goes from the engine's adapter to `EngineListener` (listener.py), `AverageState`
and `kernels.update`, with no collective. docs/development.md follows it.

The rest of this package serves the methods of `BEMA`:

    bema.py         `attach` and `BEMA`
    swap.py         putting averaged weights into the model, and the live ones back
    layers.py       what else in the model a swap must preserve: buffers, modes and caches
    tuning.py       the search for the best mix
    exporting.py    `export` and `named_tensors`
    reference.py    `copy_to`
    saved_state.py  `save` and `load`
    state_dict.py   `state_dict` and `load_state_dict`
    finish.py       the end of a run: choosing the weights to ship, and writing them
    reporting.py    printing and logging, for the trainer and the callbacks
"""

from scale_bema.hook.bema import BEMA, attach

__all__ = ["BEMA", "attach"]
