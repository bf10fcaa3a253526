"""What checkpoints cost at scale. docs/scale.md has the results."""
