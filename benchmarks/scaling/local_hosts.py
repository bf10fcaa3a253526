"""Rehearse a multi-node launch on one Linux machine. Needs root and iproute2.

Each host is a network namespace with its own name and network card, on a bridge that leads nowhere
else. The job starts through the script in launch/ that a cluster would use. In place of ssh, a
stand-in runs the command in the named host.

    python -m benchmarks.scaling.local_hosts --launcher mpi --hosts 2 launch/train.py --steps 4
"""

import argparse
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

LAUNCH = Path(__file__).resolve().parents[2] / "launch"
LAUNCHERS = {
    "torchrun": (),
    "mpi": ("mpiexec",),
    "deepspeed": (),
    "slurm": ("munged", "slurmctld", "slurmd", "sbatch"),
}
"""Each with the programs that it needs."""
MAX_HOSTS = 16

_SSH = """#!/bin/sh
while :; do
    case $1 in
        -[olp]) shift 2 ;;
        -*) shift ;;
        *) break ;;
    esac
done
host=$1; shift
exec ip netns exec {prefix}"$host" unshare --uts sh -c \\
    'hostname "$1" && mount --bind "$2" /etc/hosts && exec bash -c "$3"' - "$host" {names} "$*"
"""


@dataclass(frozen=True)
class Hosts:
    names: list[str]
    prefix: str
    """Starts the name of each namespace."""
    folder: Path

    def start(self, host: str, words: Sequence[object], **env: str) -> subprocess.Popen[bytes]:
        """Start a command on one host, with this Python's environment active."""
        shared = {
            "PATH": f"{self.folder}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHON": sys.executable,
            "HYDRA_LAUNCHER_EXEC": str(self.folder / "ssh"),
            "SLURM_CONF": str(self.folder / "slurm.conf"),
            "GLOO_SOCKET_IFNAME": "eth0",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",  # the hosts would all take the same GPUs
        }
        command = [self.folder / "ssh", host, shlex.join(map(str, words))]
        return subprocess.Popen(command, env=os.environ | shared | env, stdin=subprocess.DEVNULL)

    def run(self, launcher: str, ranks_per_host: int, program: Sequence[str], limit: float) -> int:
        """The job's exit status: that of the first host to fail, or 124 after `limit` seconds."""
        started = self._launch(launcher, str(ranks_per_host), program)
        deadline = time.monotonic() + limit
        while time.monotonic() < deadline:
            statuses = [process.poll() for process in started]
            if any(statuses) or None not in statuses:
                return next(filter(None, statuses), 0)
            time.sleep(0.1)
        return 124

    def _launch(
        self, launcher: str, slots: str, program: Sequence[str]
    ) -> list[subprocess.Popen[bytes]]:
        first, command = self.names[0], [LAUNCH / f"{launcher}.sh", *program]
        if launcher == "torchrun":
            env = {"NODES": str(len(self.names)), "MASTER_ADDR": first, "RANKS_PER_NODE": slots}
            return [
                self.start(name, command, NODE_RANK=str(number), **env)
                for number, name in enumerate(self.names)
            ]
        if launcher == "mpi":
            return [self.start(first, command, HOSTS=",".join(self.names), RANKS_PER_NODE=slots)]
        if launcher == "deepspeed":
            hostfile = self.folder / "hostfile"
            hostfile.write_text("".join(f"{name} slots={slots}\n" for name in self.names))
            return [self.start(first, command, HOSTFILE=str(hostfile))]
        sbatch = _start_slurm(self.start, self.names, self.folder, int(slots))
        return [self.start(first, [*sbatch, LAUNCH / "slurm.sbatch", *program])]

    def sent(self) -> dict[str, int]:
        """The bytes that each host's network card has sent."""
        counter = "/sys/class/net/eth0/statistics/tx_bytes"
        return {
            name: int(_ip(f"netns exec {self.prefix}{name} cat {counter}")) for name in self.names
        }


def why_unavailable(launcher: str) -> str | None:
    """Why a launch cannot be rehearsed here, if it cannot."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    if missing := [name for name in LAUNCHERS[launcher] if not shutil.which(name, path=path)]:
        return f"a launch with {launcher} needs {', '.join(missing)}"
    if sys.platform != "linux" or not (shutil.which("ip") and shutil.which("unshare")):
        return "local hosts need Linux, with iproute2 and util-linux"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "local hosts need root, with the right to make namespaces"
    return None


@contextmanager
def local_hosts(count: int) -> Iterator[Hosts]:
    """Afterwards the hosts are gone, and so is whatever still ran in them."""
    prefix, names = f"bema-{secrets.token_hex(4)}-", [f"host{n}" for n in range(count)]
    addresses = {name: f"10.77.0.{n + 1}" for n, name in enumerate(names)}
    macs = {name: f"02:00:00:00:00:{n + 1:02x}" for n, name in enumerate(names)}
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        for name in ("switch", *names):
            _ip(f"netns add {prefix}{name}")
            cleanup.callback(_remove, prefix + name)
        switch = f"-n {prefix}switch"
        _ip(f"{switch} link add bridge0 up type bridge")
        for name in names:
            host = f"-n {prefix}{name}"
            _ip(f"{switch} link add {name} type veth peer name eth0 netns {prefix}{name}")
            _ip(f"{switch} link set {name} master bridge0 up")
            # Without IPv6 addresses and ARP, an idle host sends nothing at all.
            _ip(f"{host} link set eth0 address {macs[name]} addrgenmode none")
            _ip(f"{host} address add {addresses[name]}/24 dev eth0")
            _ip(f"{host} link set eth0 up")
            _ip(f"{host} link set lo up")
            for other in set(names) - {name}:
                _ip(f"{host} neighbour add {addresses[other]} lladdr {macs[other]} dev eth0")
        # torch looks its peers up by their IPv6-mapped addresses too.
        forms = ("", "::ffff:")
        lines = [f"{form}{at} {name}\n" for name, at in addresses.items() for form in forms]
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))
        ssh = _SSH.format(prefix=prefix, names=shlex.quote(f"{folder}/hosts"))
        (folder / "ssh").write_text(ssh)
        (folder / "ssh").chmod(0o755)
        yield Hosts(names, prefix, folder)


def _ip(words: str) -> str:
    return subprocess.check_output(["ip", *words.split()], text=True)


def _remove(namespace: str) -> None:
    for pid in _ip(f"netns pids {namespace}").split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    _ip(f"netns delete {namespace}")


_SLURM_CONF = """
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
_SUBMIT_AND_WAIT = r"""
folder=$1; shift
touch "$folder/job.log" "$folder/ended"
sbatch --output="$folder/job.log" "$@" || exit
tail --follow --sleep-interval=0.1 --pid=$$ "$folder/job.log" &
until last=$(grep -Ev 'JobState=(PENDING|REQUEUED)' "$folder/ended"); do sleep 0.2; done
[[ $last == *JobState=COMPLETED* ]]
"""


def _start_slurm(
    start: Callable[[str, list[str]], subprocess.Popen[bytes]],
    hosts: Sequence[str],
    folder: Path,
    slots: int,
) -> list[str]:
    """Start a Slurm cluster with a key, a config and state of its own. It ends with the hosts.

    Returns an sbatch command that waits for its job.
    `start(host, command)` starts a command on a host.
    """

    def run(host: str, command: list[str]) -> None:
        if status := start(host, command).wait(60):
            raise SystemExit(f"{command[0]} did not start on {host}: exit status {status}.")

    first = hosts[0]
    config = _SLURM_CONF.format(first=first, folder=folder, names=",".join(hosts), slots=slots)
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
        *("bash", "-c", _SUBMIT_AND_WAIT, "submit", str(folder), f"--nodes={len(hosts)}"),
        *(f"--ntasks-per-node={slots}", "--cpus-per-task=1", "--gpus-per-node=0"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.scaling.local_hosts",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--launcher", choices=LAUNCHERS, default="torchrun")
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--ranks_per_host", type=int, default=1)
    parser.add_argument("--limit", type=float, default=600, help="seconds until the job is ended")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a script and its arguments")
    args = parser.parse_args()
    if not (1 <= args.hosts <= MAX_HOSTS and 1 <= args.ranks_per_host <= 16 and args.program):
        parser.error(f"give a program, 1 to {MAX_HOSTS} hosts, and 1 to 16 ranks for each")
    if reason := why_unavailable(args.launcher):
        parser.error(reason)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the hosts are removed
    with local_hosts(args.hosts) as hosts:
        status = hosts.run(args.launcher, args.ranks_per_host, args.program, args.limit)
        sent = ", ".join(f"{name} {count:,}" for name, count in hosts.sent().items())
        print(f"Exit status {status}. Bytes sent in the whole launch: {sent}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
