"""Hugging Face model folders: writing one from shards, and reading one."""
