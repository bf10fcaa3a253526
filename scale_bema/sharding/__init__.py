"""Where a rank's local tensors lie in the whole model, and putting them together again."""
