"""The sizes of a job's parallel groups. Needs no torch and no running ranks."""

from dataclasses import dataclass

from scale_bema.errors import InputError


@dataclass(frozen=True)
class Layout:
    """How `world_size` ranks divide the model. Whatever is left over is data parallelism."""

    world_size: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    sequence_parallel: bool = False

    def __post_init__(self) -> None:
        for name in ("world_size", "tensor", "pipeline", "context"):
            if (size := getattr(self, name)) < 1:
                group = name.removesuffix("_size")
                raise InputError(f"The {group} size must be at least 1, not {size}.")
        if self.world_size % self.model_ranks:
            fitting = (self.world_size // self.model_ranks + 1) * self.model_ranks
            raise InputError(
                f"One copy of the model takes {self.model_ranks} ranks (tensor {self.tensor} × "
                f"pipeline {self.pipeline} × context {self.context}), which does not divide the "
                f"world size {self.world_size}. Start a multiple of {self.model_ranks} ranks, "
                f"such as {fitting}."
            )

    @property
    def model_ranks(self) -> int:
        """Ranks that work together on one micro-batch."""
        return self.tensor * self.pipeline * self.context

    @property
    def data(self) -> int:
        """Data-parallel size."""
        return self.world_size // self.model_ranks

    @property
    def seq_multiple(self) -> int:
        """What `seq_len` must be a multiple of.

        Context parallelism deals each rank two chunks, to even out causal attention. Sequence
        parallelism then splits a context rank's positions over the tensor ranks.
        """
        chunks = 2 * self.context if self.context > 1 else 1
        return chunks * (self.tensor if self.sequence_parallel else 1)
