#!/usr/bin/env bash
# Start a whole job with MPICH's, Intel MPI's or Open MPI's mpiexec. Run it once:
#
#   HOSTS=node0,node1 RANKS_PER_NODE=8 launch/mpi.sh launch/train.py --config run.yaml
#
#   HOSTS           the machines, separated by commas
#   RANKS_PER_NODE  ranks on each: one for each GPU
#   MPIEXEC         the launcher of the MPI library that mpi4py loads (mpiexec)
#   PYTHON          the interpreter that has scale_bema, at the same path everywhere (python)
set -euo pipefail
: "${1:?usage: launch/mpi.sh PROGRAM [ARGUMENTS...]}"
: "${HOSTS:?set it to the machines, separated by commas}"
if [[ ! ${RANKS_PER_NODE:-} =~ ^[1-9][0-9]{0,3}$ ]]; then
    echo "RANKS_PER_NODE must be a number from 1 to 9999, such as the GPUs of one machine." >&2
    exit 2
fi
for word in "$@"; do
    if [[ $word == : ]]; then
        echo "mpiexec would take the argument ':' for the start of a second program." >&2
        exit 2
    fi
done

mpiexec=${MPIEXEC:-mpiexec}
python=$(command -v -- "${PYTHON:-python}") || { echo "${PYTHON:-python}: not found" >&2; exit 2; }
IFS=, read -ra hosts <<<"$HOSTS"
slots=$(IFS=,; echo "${hosts[*]/%/:$RANKS_PER_NODE}")

source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"
# Both take only the names, and send the values over their own connections.
if [[ $("$mpiexec" --version 2>&1) =~ Open\ MPI|OpenRTE ]]; then
    options=(--host "$slots" --bind-to none) # it would pin each rank to one core
    for name in $(carried_variables); do options+=(-x "$name"); done
else
    options=(-hosts "$slots" -genvlist "$(carried_variables | paste -sd,)")
fi
exec "$mpiexec" -n $((${#hosts[@]} * RANKS_PER_NODE)) "${options[@]}" "$python" "$@"
