"""The adapter for Megatron-Core.

`placement` says where a rank's tensors lie in the whole model, and `optimizers` which of their
elements it has masters for. `adapter` makes shards of the two.

For an export in Hugging Face format, `hf_config` derives a config, `hf_guard` checks that it
describes the same function, and `hf_names` renames the shards.
"""
