"""What the hook costs: `python -m benchmarks.hook --help`, and docs/performance.md."""
