"""The trainer under Megatron-Core."""
