#!/usr/bin/env bash
# Qwen3-30B-A3B, a mixture of 128 experts, from scratch at a constant rate, on four machines of
# 8 × 80 GB GPUs with Transformer Engine. A starting point: Megatron's validator accepts it, and it
# has not run on any GPU. On each machine:
#   MASTER_ADDR=HOST configs/megatron/qwen3_30b_a3b.sh DATA_PREFIX FOLDER [more flags]
set -euo pipefail
prefix=${1:?the prefix of the .bin and .idx files} folder=${2:?the folder to save to}

model=(
  --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144 --swiglu
  --num-attention-heads 32 --group-query-attention --num-query-groups 4 --kv-channels 128
  --normalization RMSNorm --norm-epsilon 1e-6 --qk-layernorm --disable-bias-linear
  --position-embedding-type rope --rotary-base 1000000 --max-position-embeddings 40960
  --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
)
experts=(
  --num-experts 128 --moe-ffn-hidden-size 768 --moe-router-topk 8 --moe-router-dtype fp32
  --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-3
  --moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-permute-fusion
)
layout=(
  --bf16 --pipeline-model-parallel-size 2 --expert-model-parallel-size 8
  --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
)
data=(
  --data-path "$prefix" --split 99,1,0 --seq-length 4096
  --tokenizer-type HuggingFaceTokenizer --tokenizer-model Qwen/Qwen3-30B-A3B
)
training=(
  --train-iters 100000 --micro-batch-size 1 --global-batch-size 512
  --lr 3e-4 --lr-decay-style constant --lr-warmup-iters 2000
  --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1.0
  --log-interval 10 --eval-interval 1000 --eval-iters 4
  --save "$folder" --load "$folder" --save-interval 1000 --exit-signal-handler
)

# On SIGTERM the ranks save, and torchrun would give them only 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
exec torchrun --nnodes 4 --nproc_per_node 8 \
  --rdzv_backend c10d --rdzv_endpoint "${MASTER_ADDR:?the first machine}:${MASTER_PORT:-29500}" \
  "$(dirname "${BASH_SOURCE[0]}")/../../launch/pretrain_gpt.py" \
  "${model[@]}" "${experts[@]}" "${layout[@]}" "${data[@]}" "${training[@]}" \
  --bema --bema-method power "${@:3}"
