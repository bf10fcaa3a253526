"""Pass-or-fail expressions over a run's metrics."""
