"""Time and memory of `scale-bema metrics dump`, beside TensorBoard's EventAccumulator.

    python benchmarks/metrics_dump.py [--points 250000 1000000]

The logs are those of PyTorch's SummaryWriter, one point in each record: ten tags, in five attempts
that each repeat the last twentieth of the one before. Each reader runs in a process of its own,
and its CPU time includes its imports. The dump merges and writes JSON; EventAccumulator only loads.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scale_bema.metrics.tensorboard import scalars_record, version_record

TAGS = [f"train/metric_{index}" for index in range(10)]
ATTEMPTS = 5

ACCUMULATE = """
import sys
from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator
events = EventAccumulator(sys.argv[1], size_guidance={SCALARS: 0}).Reload()
assert sum(len(events.Scalars(tag)) for tag in events.Tags()[SCALARS]) == int(sys.argv[2])
"""


def write_logs(folder: Path, points: int) -> tuple[int, int]:
    """Gives the number of points written, and the last step."""
    length = points // len(TAGS) // ATTEMPTS
    for attempt in range(ATTEMPTS):
        first = attempt * (length - length // 20) + 1
        with (folder / f"events.out.tfevents.{attempt}").open("wb") as file:
            file.write(version_record(attempt * 1e6))
            for step in range(first, first + length):
                for tag in TAGS:
                    file.write(scalars_record(step, {tag: 1 / step}, attempt * 1e6 + step))
    return length * ATTEMPTS * len(TAGS), first + length - 1


def measure(*arguments: object) -> tuple[float, float]:
    """CPU seconds and peak resident MB of one Python process."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} ended with status {status}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def check_dump(path: Path, last_step: int) -> None:
    """In another process: on Linux a child's peak memory starts at that of its parent."""
    lengths = f"{{len(steps) for steps in json.load(open({json.dumps(str(path))})).values()}}"
    measure("-c", f"import json; assert {lengths} == {{{last_step}}}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--points", type=int, nargs="+", default=[250_000, 1_000_000])
    sizes = parser.parse_args().points
    print("| Points | dump, CPU s | dump, MB | EventAccumulator, CPU s | EventAccumulator, MB |")
    print("|---|---|---|---|---|")
    for size in sizes:
        with tempfile.TemporaryDirectory() as name:
            logs, output = Path(name), Path(name) / "dump.json"
            points, last_step = write_logs(logs, size)
            dump = ("-m", "scale_bema.cli.main", "metrics", "dump", logs, "--output_path", output)
            results = (measure(*dump), measure("-c", ACCUMULATE, logs, points))
            check_dump(output, last_step)
        cells = " | ".join(f"{seconds:.1f} | {megabytes:.0f}" for seconds, megabytes in results)
        print(f"| {points:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
