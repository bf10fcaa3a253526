"""The averaging methods, their state on one rank, and the kernels that update and read it.

What to compute. These need no torch, and also serve the commands that work on checkpoints:

    config.py           `BEMAConfig`, and the schedules of α and β
    methods.py          BEMA, the EMA, the power average and others. A new method goes here
    blend.py            the linear combinations in which a method states its updates and reads
    average_set.py      the averages of one run, and which weights can be read from them

Computing it on this rank's shards:

    state.py            the state's tensors, and what each optimizer step does to them
    kernels.py          the arithmetic, in C, in Triton or in torch
    placement.py        keeping the state on the host
    norm_statistics.py  BatchNorm's running statistics, which are averaged too
    continuity.py       noticing a load or a rollback of the weights
    weight_sample.py    a few weights that are saved with a state, to tell which it belongs to
"""
