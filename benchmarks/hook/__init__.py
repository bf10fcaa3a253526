"""What the hook costs: `python -m benchmarks.hook --help`, and docs/measurements.md."""
