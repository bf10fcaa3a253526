# `make demo`: the tiny default model from random weights, for long enough that averaging helps.
steps: 500
eval_every: 100
global_batch_size: 4
lr: 2.0e-3
zero_stage: 2
bema: true
data:
  max_length: 128
metrics:
  console_every: 100
