"""Callbacks that bring the hook into other libraries' training loops."""
