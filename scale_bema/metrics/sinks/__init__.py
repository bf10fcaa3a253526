"""Where the logger writes: metrics.jsonl, TensorBoard, W&B and the console."""

from collections.abc import Mapping


class Sink:
    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        """A late value comes after later steps. If its tag has that step already, it counts."""
        raise NotImplementedError

    def flush(self) -> None:
        """Put what was written on disk, if the sink has a file."""

    def close(self) -> None:
        """Release the sink's file or connection, if it has one."""
