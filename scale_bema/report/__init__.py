"""Plots of runs, and which weights to take from each. Nothing here imports torch."""
