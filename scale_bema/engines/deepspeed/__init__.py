"""The hook's adapter for DeepSpeed."""
