# The resolved settings of a scale_bema run. Format version 1.
model: model
precision: fp32
steps: 6
micro_batch_size: 2
global_batch_size: 5
lr: 0.01
min_lr: 0.0
lr_decay_style: constant
lr_warmup_iters: 0
weight_decay: 0.0
adam_beta1: 0.9
adam_beta2: 0.999
adam_eps: 0.0001
clip_grad: 1.0
activation_checkpointing: false
seed: 0
deepspeed_config: null
zero_stage: 3
tensor_model_parallel_size: 1
pipeline_model_parallel_size: 1
virtual_pipeline_model_parallel_size: null
sequence_parallel: false
context_parallel_size: 1
use_distributed_optimizer: false
overlap_grad_reduce: false
overlap_param_gather: false
make_vocab_size_divisible_by: 128
recompute_granularity: null
transformer_impl: null
distributed_timeout_minutes: 30
engine: deepspeed
output_dir: run
eval_every: 0
save_every: 500
keep_checkpoints: 2
resume_from: null
exit_after_steps: 4
bema:
  enabled: true
  update_freq: 2
  ema_power: 0.5
  bias_power: 0.2
  lag: 10.0
  update_after: 0
  multiplier: 1.0
  min_ema_multiplier: 0.0
  method: bema
  decay: null
  extra:
    twice:
      update_freq: 2
      ema_power: 0.5
      bias_power: 0.2
      lag: 10.0
      update_after: 0
      multiplier: 1.0
      min_ema_multiplier: 0.0
      method: dema
      decay: null
  offload: null
  tune: false
  tune_examples: null
data:
  train: train.jsonl
  eval: test.jsonl
  prompt_key: null
  response_key: null
  messages_key: null
  text_key: null
  max_length: 1024
  max_eval_examples: null
metrics:
  console_every: 10
  tensorboard: false
  wandb_project: null
  wandb_entity: null
  wandb_name: null
  wandb_mode: null
profile:
  first_step: null
  steps: 3
  ranks:
  - 0
snapshot:
  enabled: false
  dir: null
  include: []
  max_file_mb: 10.0
  max_total_mb: 200.0
