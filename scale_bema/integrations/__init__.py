"""Callbacks that bring the hook into other libraries' training loops. A new one is a folder here.

    callback.py  the class that users pass to the framework: its arguments and its events
    hook.py      one training run's hook, and its place in the framework's checkpoints
    held_out.py  the framework's validation data, as a `HeldOut`

A callback makes these calls, and `common.py` has what else they share:

    at the start     `attach`, `bema.load` on a resume, `exporting.check` and `claim_outputs`
    in a checkpoint  `bema.save` or `bema.state_dict`
    in a validation  `bema.swapped`
    at the end       `finish`
"""
