"""The shard store: named groups of tensors, written by each rank and read in any layout.

docs/development.md describes the files. They are JSON and safetensors; nothing is pickled.
"""

from scale_bema.checkpoint.store.index import MANIFEST, VERSION
from scale_bema.checkpoint.store.rank_file import SPAN_BYTES
from scale_bema.checkpoint.store.reader import Store
from scale_bema.checkpoint.store.writer import write

__all__ = ["MANIFEST", "SPAN_BYTES", "VERSION", "Store", "write"]
