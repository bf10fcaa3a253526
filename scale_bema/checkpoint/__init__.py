"""Atomic folders, and the shard store that loads at any layout."""
