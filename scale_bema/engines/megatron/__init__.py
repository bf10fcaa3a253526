"""The hook's adapter for Megatron-Core."""
