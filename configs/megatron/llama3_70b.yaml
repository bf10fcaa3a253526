# Llama 3.1 70B on 8 or more machines of 8 × 80 GB GPUs. A starting point: it has not run on any.
# On 64 GPUs, weights, gradients, optimizer and average take about 36 GB of each.
#   torchrun --nnodes 8 --nproc_per_node 8 \
#     --rdzv_backend c10d --rdzv_endpoint HOST launch/train.py \
#     --config configs/megatron/llama3_70b.yaml --data.train FILE --output_dir DIR --bema
engine: megatron
model: meta-llama/Llama-3.1-70B
precision: bf16
tensor_model_parallel_size: 8
pipeline_model_parallel_size: 4
virtual_pipeline_model_parallel_size: 5
sequence_parallel: true
use_distributed_optimizer: true
overlap_grad_reduce: true
overlap_param_gather: true
steps: 2000
micro_batch_size: 1
global_batch_size: 128
lr: 5.0e-6
lr_warmup_iters: 50
eval_every: 200
save_every: 200
data:
  max_length: 4096
