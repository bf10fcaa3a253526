"""Strong and weak scaling of an update across local hosts. Needs root, iproute2 and matplotlib.

Other flags go to update.py. On a real cluster, start that file with a script in launch/ instead.
"""

import argparse
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.scaling import report
from benchmarks.scaling.local_hosts import LAUNCHERS, MAX_HOSTS, local_hosts, obstacle


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.scaling", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--launcher", choices=LAUNCHERS, default="torchrun")
    parser.add_argument("--hosts", nargs="+", type=int, default=[1, 2, 4], help="one rank each")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks/scaling"))
    args, others = parser.parse_known_args()
    if not all(1 <= count <= MAX_HOSTS for count in args.hosts):
        parser.error(f"--hosts takes numbers from 1 to {MAX_HOSTS}")
    if reason := obstacle(args.launcher):
        parser.error(reason)
    if find_spec("matplotlib") is None:
        parser.error("the plot needs matplotlib")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the hosts are removed
    update = Path(__file__).with_name("update.py")
    program = [str(update), "--output_dir", str(args.output_dir), *others]
    for count in args.hosts:
        with local_hosts(count) as hosts:
            if status := hosts.run(args.launcher, 1, program, limit=1800):
                return status
    print("\nAll launches:\n")
    report.summarise(args.output_dir)
    return 0


if __name__ == "__main__":
    sys.exit(main())
