# Two copies of the tiny default model, each on two tensor ranks. The copies share the master
# weights, Adam's moments and the average between them. Runs on a CPU.
#   torchrun --nproc_per_node 4 launch/train.py --config configs/megatron/tp2_dp2.yaml --bema
engine: megatron
tensor_model_parallel_size: 2
sequence_parallel: true
use_distributed_optimizer: true
overlap_grad_reduce: true
overlap_param_gather: true
steps: 40
micro_batch_size: 2
global_batch_size: 4
data:
  max_length: 128
  max_eval_examples: 32
