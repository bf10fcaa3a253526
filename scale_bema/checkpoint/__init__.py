"""Writing shards to disk and reading them back, in any layout."""
