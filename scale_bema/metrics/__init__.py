"""Logs with one value for each tag and step, however often a run resumes. No torch is imported."""

from scale_bema.metrics.attempts import Attempt, read_attempts
from scale_bema.metrics.hardware import mfu
from scale_bema.metrics.logger import MetricLogger
from scale_bema.metrics.sinks import MetricsConfig

__all__ = ["Attempt", "MetricLogger", "MetricsConfig", "mfu", "read_attempts"]
