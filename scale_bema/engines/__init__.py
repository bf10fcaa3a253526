"""One adapter for each training engine: its shards, its step signal and its swap."""
