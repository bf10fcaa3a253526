#!/usr/bin/env bash
# Start a job on the machines of a DeepSpeed hostfile (see hostfile.example). Run it once, and it
# reaches them with ssh and takes your environment along:
#
#   HOSTFILE=hosts launch/deepspeed.sh launch/train.py --config run.yaml
#
#   HOSTFILE     a line `NAME slots=RANKS` for each machine
#   NODE_RANK    without ssh: run this on every machine, with its place in the file, from 0
#   MASTER_ADDR  the name or address of the first machine (its name in the file)
#   MASTER_PORT  a free port there (29500)
#   SSH_OPTIONS  more words for ssh, such as `-p 2222`
#   PYTHON       the interpreter that has scale_bema, at the same path everywhere (python)
set -euo pipefail
: "${1:?usage: launch/deepspeed.sh PROGRAM [ARGUMENTS...]}"
# Given no hosts, DeepSpeed would quietly train on this machine alone.
names=$(tr -d '\r' <"${HOSTFILE:?set it to the hostfile}" | awk 'NF && $1 !~ /^#/ { print $1 }')
if [[ -z $names ]]; then
    echo "$HOSTFILE names no machine." >&2
    exit 2
fi
mapfile -t hosts <<<"$names"

runner=(-m deepspeed.launcher.runner --master_addr "${MASTER_ADDR:-${hosts[0]}}")
runner+=(--master_port "${MASTER_PORT:-29500}" --no_local_rank --no_ssh)
python=$(command -v -- "${PYTHON:-python}") || { echo "${PYTHON:-python}: not found" >&2; exit 2; }
if [[ -n ${NODE_RANK:-} || ${#hosts[@]} == 1 ]]; then
    exec "$python" "${runner[@]}" --hostfile "$HOSTFILE" --node_rank "${NODE_RANK:-0}" "$@"
fi

# DeepSpeed's own way to other machines, pdsh, puts variables on a command line without quoting.
command -v ssh >/dev/null || { echo "ssh: not found. Install it, or use NODE_RANK." >&2; exit 2; }
here=$(dirname -- "${BASH_SOURCE[0]}")
source "$here/environment.sh"
exec "$python" "$here/over_ssh.py" "$(carried_variables)" "$names" "$HOSTFILE" "${runner[*]}" "$@"
