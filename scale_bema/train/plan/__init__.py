"""Projecting the memory and time that averaging takes, from a model's config alone."""
