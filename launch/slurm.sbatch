#!/usr/bin/env bash
# A Slurm job that saves before its time is up, and queues itself again until the run is finished.
# Options given to sbatch override those below:
#
#   sbatch --nodes 4 launch/slurm.sbatch launch/train.py --config run.yaml --output_dir runs/a
#
#   MAX_REQUEUES  restarts after which the job no longer queues itself (100)
#   PYTHON        the interpreter that has scale_bema (python)
#
#SBATCH --job-name=scale-bema
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The ranks get this signal so many seconds before the limit. Allow for a step and a checkpoint.
#SBATCH --signal=USR1@600
set -euo pipefail

refuse() { echo "slurm.sbatch: $1" >&2; exit 2; }

output_dir='' previous='' benchmark=false
for word in "$@"; do
    [[ $previous == --output[_-]dir ]] && output_dir=$word
    [[ $word == --output[_-]dir=* ]] && output_dir=${word#*=}
    # benchmarks/overhead.py saves nothing to go on from, and `stopped` would be the real run's.
    [[ $word == --report_dir || $word == --report_dir=* ]] && benchmark=true
    previous=$word
done
limit=${MAX_REQUEUES:-100}
[[ -n ${SLURM_JOB_ID:-} ]] || refuse "submit this file with sbatch."
$benchmark || [[ -n $output_dir ]] ||
    refuse "give --output_dir after the program, to show where the run is."
[[ $limit =~ ^(0|[1-9][0-9]{0,8})$ ]] || refuse "MAX_REQUEUES must be a whole number."

# This shell gets SIGTERM when Slurm itself ends the job: scancel, pre-emption, the time limit.
# It must outlive the ranks' save, and must not bring a cancelled job back.
ended=false
trap 'ended=true' TERM
trap ':' USR1

# One task for each GPU, so that Slurm's signals reach the ranks: torchrun would die of SIGUSR1.
# After `sbatch --export=NAME`, srun would otherwise pass on only that part of this environment.
status=0
srun --export=ALL --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    "${PYTHON:-python}" "$@" || status=$?

# A failure would only repeat itself. A run that has saved and has steps left leaves `stopped`.
if ((status != 0)) || $ended || $benchmark || [[ ! -e $output_dir/stopped ]]; then
    exit "$status"
fi
if ((${SLURM_RESTART_COUNT:-0} >= limit)); then
    echo "slurm.sbatch: the run is saved but unfinished after $limit restarts (MAX_REQUEUES)." >&2
    exit 1
fi
# One task of an array has the whole array's job id.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}}
echo "The run is saved and has steps left: queueing job ${job:-$SLURM_JOB_ID} again."
scontrol requeue "${job:-$SLURM_JOB_ID}"
