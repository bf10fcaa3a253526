# The tiny default model, split over two tensor ranks and two pipeline stages. Runs on a CPU.
#   torchrun --nproc_per_node 4 launch/train.py --config configs/megatron/tp2_pp2.yaml --bema
engine: megatron
tensor_model_parallel_size: 2
pipeline_model_parallel_size: 2
steps: 40
micro_batch_size: 2
global_batch_size: 4
data:
  max_length: 128
  max_eval_examples: 32
