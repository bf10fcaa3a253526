#!/usr/bin/env bash
# A tiny Llama, from scratch at a constant rate, on two ranks. It needs no GPU and no download.
#   configs/megatron/tiny.sh [FOLDER [more flags]]
# The same command again resumes the run.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
folder=${1:-runs/tiny}

test -f "$folder/data/text.idx" || python -W ignore "$here/tiny_data.py" "$folder/data/text"

model=(
  --num-layers 2 --hidden-size 64 --ffn-hidden-size 192 --swiglu
  --num-attention-heads 4 --group-query-attention --num-query-groups 2
  --normalization RMSNorm --disable-bias-linear
  --position-embedding-type rope --max-position-embeddings 64
  --attention-dropout 0 --hidden-dropout 0 --transformer-impl local
)
data=(
  --data-path "$folder/data/text" --split 90,10,0 --seq-length 64 --num-workers 0
  --tokenizer-type NullTokenizer --vocab-size 257
)
training=(
  --train-iters 300 --micro-batch-size 8 --global-batch-size 16
  --lr 3e-3 --lr-decay-style constant --lr-warmup-iters 20 --use-distributed-optimizer
  --log-interval 50 --eval-interval 100 --eval-iters 8
  --save "$folder" --load "$folder" --save-interval 100 --exit-signal-handler
)

exec torchrun --standalone --nproc_per_node 2 "$here/../../launch/pretrain_gpt.py" \
  "${model[@]}" "${data[@]}" "${training[@]}" --bema --bema-method power "${@:2}"
