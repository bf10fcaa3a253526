"""The adapters through which the hook reaches each training engine.

An engine's folder has an `adapter.py`, whose `build_adapter(model, optimizer, **options)` returns a
subclass of `sharding.adapter.Adapter`. That supplies three things:

- Shards: this rank's master weights, its working weights, and where both lie in the whole model.
  The engine's `placement.py` works out those places.
- A step signal: `connect` makes each optimizer step call the listener's `before_step` and
  `after_step`. For torch optimizers, `optimizer_steps.py` does that.
- A swap: whatever makes the model compute with the values that the hook writes to the working
  weights, and leaves training as it was afterwards.

Averaging, checkpoints and exports are written once, over shards, and know nothing of engines.

To add an engine, write such a folder and have `dispatch._engine_of` recognise its objects. Then
give `tests/contract/suite.py` a `Job` that trains with it, as the folders in `tests/engines` do.
"""
