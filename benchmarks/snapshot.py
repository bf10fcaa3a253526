"""How long a code snapshot takes, and what its secret scan flags in real code.

    python benchmarks/snapshot.py [--files 50000] [--bytes 2000]
    python benchmarks/snapshot.py --scan FOLDER
    python benchmarks/snapshot.py --misses

The repository's files are slices of the installed Transformers, which is full of keys and tokens.
Each time is that of one `scale-bema snapshot`, with its imports and its git commands.
`--scan` prints each line that a snapshot would redact in a folder's source and config files.
`--misses` draws random values, each alone on a line, and counts those that the rules leave.
"""

import argparse
import itertools
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from scale_bema.provenance.rules import is_code, syntax_of
from scale_bema.provenance.secrets import find_secrets, replace_secrets

TEXT = {".md", ".rst", ".txt"}
BASE62 = string.ascii_letters + string.digits
ALPHABETS = {
    "hex": "0123456789abcdef",
    "base32": string.ascii_uppercase + "234567",
    "base36": string.ascii_lowercase + string.digits,
    "base62": BASE62,
    "base64": BASE62 + "+/",
    "base64url": BASE62 + "-_",
    "punctuated": BASE62 + "!@#$%^&*",
    "Django": string.ascii_lowercase + string.digits + "!@#$%^&*(-_=+)",
    "letters": string.ascii_letters,
    "lower case": string.ascii_lowercase,
}
LENGTHS = (16, 20, 24, 32, 40, 64)


def make_repository(folder: Path, files: int, size: int) -> None:
    package = Path(find_spec("transformers").origin).parent
    code = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    starts = itertools.cycle(range(0, len(code) - size, size))
    for index, start in zip(range(files), starts, strict=False):
        path = folder / f"part{index // 5000}/module{index // 50}/file{index}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(code[start : start + size])
    # The threshold makes git write one pack, and not 50,000 objects.
    settings = ["user.name=test", "user.email=test@example.invalid", "core.bigFileThreshold=1"]
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run(git + words, cwd=folder, check=True)


def time_snapshot(title: str, folder: Path, *arguments: str) -> None:
    command = [sys.executable, "-m", "scale_bema.cli.main", "snapshot", *arguments]
    # The scanner's cache starts empty, as it does on a new machine.
    env = os.environ | {"KF_RULE_CACHE_DIR": str(folder / "rules")}
    before, start = os.times(), time.perf_counter()
    subprocess.run(command, cwd=folder / "repo", env=env, check=True, capture_output=True)
    wall, after = time.perf_counter() - start, os.times()
    user = after.children_user - before.children_user
    system = after.children_system - before.children_system
    print(f"{title:<42}{wall:6.1f} s, CPU {user:.1f} s user and {system:.1f} s system", flush=True)


def scan(folder: Path) -> None:
    files = size = flagged = lines = 0
    for path in sorted(folder.rglob("*")):
        wanted = is_code(path.name) or syntax_of(path.name, b"") != "code" or path.suffix in TEXT
        if not wanted or not path.is_file():
            continue
        data = path.read_bytes()
        spans = find_secrets(data, syntax_of(path.name, data))
        for start, end, rule in spans:
            line = data.count(b"\n", 0, start) + 1
            print(f"{path.relative_to(folder)}:{line} ({rule}) {data[start:end][:40]!r}")
        files, size = files + 1, size + len(data)
        flagged, lines = flagged + bool(spans), lines + len(spans)
    print(f"{lines} findings in {flagged} of {files:,} files ({size / 1e6:.0f} MB)")


def count_misses(draws: int = 5000) -> None:
    """A value is missed if more than 8 of its characters are left."""
    rng = random.Random(0)
    print(f"{'Characters':<12}", *(f"{length:>7}" for length in LENGTHS))
    for name, alphabet in ALPHABETS.items():
        shares = []
        for length in LENGTHS:
            data = "\n".join(
                "".join(rng.choices(alphabet, k=length)) for _ in range(draws)
            ).encode()
            left = replace_secrets(data, find_secrets(data, "settings")).replace(b"REDACTED", b"")
            shares.append(sum(len(line) > 8 for line in left.split(b"\n")) / draws)
        print(f"{name:<12}", *(f"{share:7.2%}" for share in shares), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--bytes", type=int, default=2000, help="the size of each file")
    parser.add_argument("--scan", type=Path, metavar="FOLDER")
    parser.add_argument("--misses", action="store_true")
    args = parser.parse_args()
    if args.misses:
        return count_misses()
    if args.scan:
        return scan(args.scan)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_repository(folder / "repo", args.files, args.bytes)
        time_snapshot("A machine's first, which compiles rules", folder, "first")
        time_snapshot("A new snapshot", folder, "second")
        time_snapshot("The same code again", folder, "second")
        time_snapshot("A new one by name", folder, "named", "--reuse")
        time_snapshot("The same name again", folder, "named", "--reuse")
    return None


if __name__ == "__main__":
    main()
