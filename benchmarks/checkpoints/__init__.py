"""What checkpoints cost at scale. docs/measurements.md has the results."""
