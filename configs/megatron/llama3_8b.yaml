# Llama 3.1 8B on one or more machines of 8 × 80 GB GPUs. A starting point: it has not run on any.
# On 8 GPUs, weights, gradients, optimizer and average take about 44 GB of each.
#   torchrun --nproc_per_node 8 launch/train.py \
#     --config configs/megatron/llama3_8b.yaml --data.train FILE --output_dir DIR --bema
engine: megatron
model: meta-llama/Llama-3.1-8B
precision: bf16
tensor_model_parallel_size: 2
sequence_parallel: true
use_distributed_optimizer: true
overlap_grad_reduce: true
overlap_param_gather: true
steps: 2000
micro_batch_size: 1
global_batch_size: 128
lr: 1.0e-5
lr_warmup_iters: 50
eval_every: 200
save_every: 200
data:
  max_length: 4096
