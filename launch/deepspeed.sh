#!/usr/bin/env bash
# Start a job on the machines of a DeepSpeed hostfile (see hostfile.example). Run it once, and it
# reaches the others with pdsh and ssh:
#
#   HOSTFILE=hosts launch/deepspeed.sh launch/train.py --config run.yaml
#
#   HOSTFILE     a line `NAME slots=RANKS` for each machine
#   NODE_RANK    without ssh: run this on every machine, with its place in the file, from 0
#   MASTER_ADDR  the name or address of the first machine (its name in the file)
#   MASTER_PORT  a free port there (29500)
#   PYTHON       the interpreter that has scale_bema, at the same path everywhere (python)
set -euo pipefail
: "${1:?usage: launch/deepspeed.sh PROGRAM [ARGUMENTS...]}"
# Given no hosts, DeepSpeed would quietly train on this machine alone.
first=$(awk 'NF && $1 !~ /^#/ { print $1; exit }' <"${HOSTFILE:?set it to the hostfile}")
if [[ -z $first ]]; then
    echo "$HOSTFILE names no machine." >&2
    exit 2
fi

options=(--hostfile "$HOSTFILE" --master_addr "${MASTER_ADDR:-$first}")
options+=(--master_port "${MASTER_PORT:-29500}" --no_local_rank)
if [[ -n ${NODE_RANK:-} ]]; then
    options+=(--no_ssh --node_rank "$NODE_RANK")
else
    # DeepSpeed pastes these into a command for the other machines' shells, without quoting.
    for word in "$PWD" "$@"; do
        if [[ ! $word =~ ^[[:alnum:]_@+=:,./-]+$ ]]; then
            printf '%q would not reach the other machines as it is. ' "$word" >&2
            echo "Put it in a --config file, or start each machine with NODE_RANK." >&2
            exit 2
        fi
    done
fi
exec "${PYTHON:-python}" -m deepspeed.launcher.runner "${options[@]}" "$@"
