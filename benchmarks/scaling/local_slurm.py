"""A throwaway Slurm cluster on local hosts, with a key, a config and state of its own."""

import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import Popen

_CONFIG = """
ClusterName=rehearsal
SlurmctldHost={first}
SlurmUser=root
# A job that is queued again waits for its old credential to expire.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldDebug=fatal
SlurmdDebug=fatal
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
JobCompType=jobcomp/filetxt
JobCompLoc={folder}/ended
MpiDefault=none
GresTypes=gpu
# No pings, which would be counted as traffic.
SlurmdTimeout=0
SlurmdParameters=config_overrides
NodeName={names} CPUs={slots}
PartitionName=all Nodes=ALL Default=YES
"""

# Not `sbatch --wait`, which asks over the network, and ever more rarely.
_SUBMIT = r"""
folder=$1; shift
touch "$folder/job.log" "$folder/ended"
sbatch --output="$folder/job.log" "$@" || exit
tail --follow --sleep-interval=0.1 --pid=$$ "$folder/job.log" &
until last=$(grep -Ev 'JobState=(PENDING|REQUEUED)' "$folder/ended"); do sleep 0.2; done
[[ $last == *JobState=COMPLETED* ]]
"""


def serve(
    start: Callable[[str, list[str]], Popen[bytes]], hosts: Sequence[str], folder: Path, slots: int
) -> list[str]:
    """Start the daemons, which end with the hosts. Returns an sbatch that waits for its job.

    `start(host, command)` starts a command on a host.
    """

    def run(host: str, command: list[str]) -> None:
        if status := start(host, command).wait(60):
            raise SystemExit(f"{command[0]} did not start on {host}: exit status {status}.")

    first = hosts[0]
    config = _CONFIG.format(first=first, folder=folder, names=",".join(hosts), slots=slots)
    (folder / "slurm.conf").write_text(config)
    # No cgroup is used, but slurmd would fail on looking for their file system.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
    run(first, ["munged", "--force", f"--socket={folder}/munge.socket", *files])
    run(first, ["slurmctld"])
    for name in hosts:
        (folder / f"spool-{name}").mkdir()
        run(name, ["slurmd", "-N", name])
    return [
        *("bash", "-c", _SUBMIT, "submit", str(folder), f"--nodes={len(hosts)}"),
        *(f"--ntasks-per-node={slots}", "--cpus-per-task=1", "--gpus-per-node=0"),
    ]
