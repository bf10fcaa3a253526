"""Which average is best, and when: `python -m benchmarks.study --help`, docs/measurements.md."""
