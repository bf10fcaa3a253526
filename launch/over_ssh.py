"""Part of deepspeed.sh: runs DeepSpeed's launcher on each machine of a hostfile, over ssh.

Each machine's bash reads its script from ssh's standard input, so no variable's value is ever on a
command line or in a file. That input then stays open. When it closes, because this process was told
to stop or has died, the machine signals its ranks.
"""

import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

# The launcher gets a process group of its own, which its ranks inherit. SIGUSR1 makes the trainer
# save and stop, and ends any other program. After SIGTERM, the launcher would allow a save 30 s.
SCRIPT = """{{
{exports}
cd {folder} || exit
set -m
{launcher} --hostfile <(printf %s {hostfile}) --node_rank {node} "$@" </dev/null &
job=$!
set +m
{{ read -r; kill -USR1 -- -$job; }} <&0 &>/dev/null &
wait $job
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
        "launcher": shlex.join([sys.executable, *runner.split()]),
        "hostfile": shlex.quote(Path(hostfile).read_text()),
    }
    options = shlex.split(os.environ.get("SSH_OPTIONS", os.environ.get("PDSH_SSH_ARGS_APPEND", "")))
    connections = {
        host: subprocess.Popen(
            ["ssh", "-T", "-o", "BatchMode=yes", *options, host, "bash", "-s", "--", *program],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that it outlives Ctrl-C, and shows the ranks stopping
        )
        for host in names.split()
    }

    def stop(*_: object) -> None:
        for connection in connections.values():
            connection.stdin.close()

    def run(node: int, host: str) -> int:
        connection = connections[host]
        with suppress(BrokenPipeError, ValueError):  # ssh has failed, or the job was stopped
            connection.stdin.write(os.fsencode(SCRIPT.format(node=node, **fields)))
        for line in connection.stdout:
            with suppress(OSError):
                os.write(sys.stdout.fileno(), f"{host}: ".encode() + line)
        return connection.wait()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, stop)
    status = 0
    with ThreadPoolExecutor(len(connections)) as pool:
        for ended in as_completed(pool.submit(run, *each) for each in enumerate(connections)):
            if status := status or ended.result():
                stop()
    return status


def deepspeed_env() -> dict[str, str]:
    """The `NAME=value` lines of the files in which DeepSpeed looks for more variables."""
    name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    files = [file for file in (Path.home() / name, Path(name)) if file.is_file()]
    lines = (line.partition("=") for file in files for line in file.read_text().splitlines())
    return {key.strip(): value.strip() for key, equals, value in lines if equals}


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
