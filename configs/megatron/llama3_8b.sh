#!/usr/bin/env bash
# Llama 3 8B from scratch at a constant rate, on one machine of 8 × 80 GB GPUs with Transformer
# Engine. A starting point: Megatron's validator accepts it, and it has not run on any GPU.
#   configs/megatron/llama3_8b.sh DATA_PREFIX FOLDER [more flags]
set -euo pipefail
prefix=${1:?the prefix of the .bin and .idx files} folder=${2:?the folder to save to}

model=(
  --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --swiglu
  --num-attention-heads 32 --group-query-attention --num-query-groups 8
  --normalization RMSNorm --norm-epsilon 1e-5 --disable-bias-linear
  --position-embedding-type rope --rotary-base 500000 --max-position-embeddings 8192
  --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
)
layout=(
  --bf16 --tensor-model-parallel-size 2 --sequence-parallel
  --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
)
data=(
  --data-path "$prefix" --split 99,1,0 --seq-length 8192
  --tokenizer-type HuggingFaceTokenizer --tokenizer-model meta-llama/Meta-Llama-3-8B
)
training=(
  --train-iters 100000 --micro-batch-size 1 --global-batch-size 128
  --lr 3e-4 --lr-decay-style constant --lr-warmup-iters 2000
  --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1.0
  --log-interval 10 --eval-interval 1000 --eval-iters 8
  --save "$folder" --load "$folder" --save-interval 1000 --exit-signal-handler
)

# On SIGTERM the ranks save, and torchrun would give them only 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
exec torchrun --standalone --nproc_per_node 8 \
  "$(dirname "${BASH_SOURCE[0]}")/../../launch/pretrain_gpt.py" \
  "${model[@]}" "${layout[@]}" "${data[@]}" "${training[@]}" --bema --bema-method power "${@:3}"
