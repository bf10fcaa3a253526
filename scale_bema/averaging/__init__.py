"""The method, written once over shards: settings, state, update, read and swap."""
