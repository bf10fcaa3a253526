"""The parallel layout, launcher discovery and collectives."""
