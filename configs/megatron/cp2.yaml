# The tiny default model, with each sequence split over two ranks. Runs on a CPU.
#   torchrun --nproc_per_node 2 launch/train.py --config configs/megatron/cp2.yaml --bema
engine: megatron
context_parallel_size: 2
use_distributed_optimizer: true
steps: 40
micro_batch_size: 2
global_batch_size: 4
data:
  max_length: 128
  max_eval_examples: 32
