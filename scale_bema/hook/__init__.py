"""The hook that users hold: `attach`, and the `BEMA` object that it returns.

One optimizer step takes this way, on each rank alone and with no collective:

1. The engine's adapter (`engines/`) sees the step end, and calls `EngineListener.after_step`
   (listener.py), which passes it on.
2. `AverageState.after_step` (averaging/state.py) counts it, and asks each method what is due.
3. `Method.due` (averaging/methods.py) answers with an `Update`, such as "move `ema` toward θ by β".
4. `AverageState._update` looks up those tensors, and `kernels.update` (averaging/kernels.py) does
   the `lerp`.

`before_step` takes the same way to `AverageState`, which copies θ₀ there and checks that nobody has
replaced the weights. The rest of this package serves the methods of `BEMA`:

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
