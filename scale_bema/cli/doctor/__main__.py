"""Runs one check in a process of its own, and prints its findings for the parent."""

import json
import sys

from scale_bema.cli.doctor.checks import CHECKS, FINDINGS_PREFIX, Finding

part = sys.argv[1]
findings: list[Finding] = []
try:
    findings.extend(CHECKS[part].run())
except Exception as error:
    detail = f"{type(error).__name__}: {error}"
    findings.append(Finding("broken", part, detail, CHECKS[part].remedy))
print(FINDINGS_PREFIX + json.dumps(findings), flush=True)
