"""Which average is best, and when: `python -m benchmarks.study --help`, and docs/measurements.md."""
