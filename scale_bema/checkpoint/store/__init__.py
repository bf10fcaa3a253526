"""The shard store: named groups of tensors, written by each rank and read in any layout.

docs/development.md describes the files. They are JSON and safetensors; nothing is pickled.
"""

from scale_bema.checkpoint.store.index import MANIFEST
from scale_bema.checkpoint.store.reader import Store
from scale_bema.checkpoint.store.writer import write

__all__ = ["MANIFEST", "Store", "write"]
