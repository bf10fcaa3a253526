# The tiny default model's four layers, dealt alternately to two pipeline stages. Runs on a CPU.
#   torchrun --nproc_per_node 2 launch/train.py --config configs/megatron/pp2_virtual.yaml --bema
engine: megatron
pipeline_model_parallel_size: 2
virtual_pipeline_model_parallel_size: 2
steps: 40
micro_batch_size: 2
global_batch_size: 4
data:
  max_length: 128
  max_eval_examples: 32
