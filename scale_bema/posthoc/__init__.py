"""Averaging and exporting runs that have finished."""
