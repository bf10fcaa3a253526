"""Say which versions, devices, engines and kernels work here, and how to fix those that do not.

Exits with 1 if something is broken. An optional part that is merely absent is no failure.
"""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from scale_bema.cli.doctor.checks import CHECKS, FINDINGS_PREFIX, Finding
from scale_bema.cli.flags import Parser

TIMEOUT_SECONDS = 300


def main(argv: list[str]) -> int:
    parser = Parser(prog="scale-bema doctor", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"only these: {', '.join(CHECKS)}")
    parts = parser.parse_args(argv).parts or list(CHECKS)
    if unknown := [part for part in parts if part not in CHECKS]:
        parser.error(f"there is no part {unknown[0]!r}. The parts are {', '.join(CHECKS)}")
    broken = False
    with ThreadPoolExecutor(4) as pool:
        for findings in pool.map(_run_check, dict.fromkeys(parts)):
            for status, subject, detail, remedy in findings:
                print(f"{status:<8}{subject:<12}{_one_line(detail)}", flush=True)
                if remedy:
                    print(f"{'':<20}-> {remedy}")
                broken |= status == "broken"
    return int(broken)


def _run_check(part: str) -> list[Finding]:
    """Runs a check in a subprocess: a bad driver or a mismatched library may crash or hang it."""
    command = [sys.executable, "-P", "-m", __name__, part]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        problem = f"no answer within {TIMEOUT_SECONDS} s"
    else:
        _, marked, answer = done.stdout.rpartition(FINDINGS_PREFIX)
        if marked:
            return [Finding(*finding) for finding in json.loads(answer.partition("\n")[0])]
        if done.returncode < 0:
            problem = f"the check crashed: {signal.strsignal(-done.returncode)}"
        else:
            last = done.stderr.strip().rpartition("\n")[2]
            problem = f"the check ended with status {done.returncode}: {last}"
    return [Finding("broken", part, problem, CHECKS[part].remedy)]


def _one_line(text: str) -> str:
    """Messages of other libraries may be long, and hold anything."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return line if len(line) <= 500 else f"{line[:500]}..."
