"""Part of deepspeed.sh: runs DeepSpeed's launcher on each machine of a hostfile, over ssh.

Each machine's bash reads its script from ssh's standard input, so no variable's value is ever on a
command line or in a file. That input then stays open, for the name of a signal to send the ranks.
If it closes without one, because this process has died, they get SIGUSR1.
"""

import io
import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

PASSED_ON_AS = {signal.SIGTERM: "USR1", signal.SIGUSR1: "USR1", signal.SIGINT: "TERM"}

# The launcher gets a process group of its own, which its ranks inherit. SIGUSR1 ends the launcher,
# and lets the trainer take its time to save. On SIGTERM, the launcher kills the ranks after 30 s.
SCRIPT = """{{
{exports}
cd {folder} && hostfile=$(mktemp) || exit
trap 'rm -f "$hostfile"' EXIT
printf %s {hostfile} >"$hostfile"
set -m
{launcher} --hostfile "$hostfile" --node_rank {node} {program} </dev/null &
job=$!
set +m
{{ read -r signal; kill -s "${{signal:-USR1}}" -- -$job; }} <&0 &>/dev/null &
wait $job 2>/dev/null
exit
}}
"""


def main(variables: str, names: str, hostfile: str, runner: str, *program: str) -> int:
    """The first two have a word for each variable and machine. Returns the first failure."""
    env = {name: os.environ[name] for name in variables.split() if name in os.environ}
    # As DeepSpeed's launcher does for other machines.
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path.cwd()), env.get("PYTHONPATH")]))
    env |= deepspeed_env()
    fields = {
        "exports": "\n".join(shlex.join(["export", f"{k}={v}"]) for k, v in env.items()),
        "folder": shlex.quote(str(Path.cwd())),
        "hostfile": shlex.quote(Path(hostfile).read_text()),
        "launcher": shlex.join([sys.executable, *runner.split()]),
        "program": shlex.join(program),
    }
    options = shlex.split(os.environ.get("SSH_OPTIONS", os.environ.get("PDSH_SSH_ARGS_APPEND", "")))
    connections = {
        host: subprocess.Popen(
            ["ssh", "-T", *options, "-o", "BatchMode=yes", "--", host, "bash"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that it outlives Ctrl-C, and shows the ranks stopping
        )
        for host in names.split()
    }

    def send(host: str, text: str) -> None:
        with suppress(BrokenPipeError):  # ssh has ended, and `relay` gives its status
            connections[host].stdin.write(os.fsencode(text))

    def stop(name: str) -> None:
        """Only the first signal that a machine is sent counts."""
        for host in connections:
            send(host, f"{name}\n")

    def relay(host: str) -> int:
        for line in io.BufferedReader(connections[host].stdout):
            with suppress(OSError):
                os.write(sys.stdout.fileno(), f"{host}: ".encode() + line)
        return connections[host].wait()

    for node, host in enumerate(connections):
        send(host, SCRIPT.format(node=node, **fields))
    for number in PASSED_ON_AS:
        signal.signal(number, lambda number, _: stop(PASSED_ON_AS[number]))
    status = 0
    with ThreadPoolExecutor(len(connections)) as pool:
        for ended in as_completed(pool.submit(relay, host) for host in connections):
            if not status and (status := ended.result()):
                stop("TERM")  # the others may be waiting for it in a collective
    return status


def deepspeed_env() -> dict[str, str]:
    """The `NAME=value` lines of the files in which DeepSpeed looks for more variables."""
    name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    files = [file for file in (Path.home() / name, Path(name)) if file.is_file()]
    lines = (line.strip() for file in files for line in file.read_text("utf-8-sig").splitlines())
    pairs = (line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))
    return {key.strip(): os.path.expandvars(value.strip().strip('"')) for key, value in pairs}


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
