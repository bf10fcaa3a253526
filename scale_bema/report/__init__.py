"""Plots of runs, and the verdict of each. Nothing here imports torch."""
