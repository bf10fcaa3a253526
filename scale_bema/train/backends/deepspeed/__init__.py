"""The trainer under DeepSpeed."""
