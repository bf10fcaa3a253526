"""Runs one check in a process of its own."""

import sys

from scale_bema.cli.doctor.checks import print_findings

print_findings(sys.argv[1])
