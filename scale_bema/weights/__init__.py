"""Anybody's checkpoint as whole tensors that stay on disk, in one process."""

from scale_bema.weights.base import Weights
from scale_bema.weights.opening import open_weights

__all__ = ["Weights", "open_weights"]
