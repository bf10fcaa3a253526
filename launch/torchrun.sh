#!/usr/bin/env bash
# Start this machine's ranks of a job with torchrun. Run it once on every machine:
#
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/torchrun.sh launch/train.py --config run.yaml
#
#   NODES           machines in the job
#   NODE_RANK       this machine's number, from 0
#   MASTER_ADDR     the name or address of machine 0
#   MASTER_PORT     a free port there (29500)
#   RANKS_PER_NODE  ranks on this machine (one for each GPU)
#   PYTHON          the interpreter that has scale_bema (python)
set -euo pipefail
: "${1:?usage: launch/torchrun.sh PROGRAM [ARGUMENTS...]}"

exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes "${NODES:?set it to the number of machines}" \
    --node-rank "${NODE_RANK:?set it to the number of this machine, from 0}" \
    --master-addr "${MASTER_ADDR:?set it to the name of machine 0}" \
    --master-port "${MASTER_PORT:-29500}" \
    --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    -- "$@"
