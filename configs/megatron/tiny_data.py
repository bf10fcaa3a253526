"""Write PREFIX.bin and PREFIX.idx for tiny.sh: the reference manual in Python's own `help()`.

Each byte is a token, and 256 ends a document, as NullTokenizer has it with a vocabulary of 257.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

END_OF_DOCUMENT, DOCUMENT_BYTES = 256, 2000

prefix = sys.argv[1]
Path(prefix).parent.mkdir(parents=True, exist_ok=True)
# Several topics repeat the same paragraphs, which would leak into the validation split.
paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
text = "\n\n".join(paragraphs).encode()
builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
for start in range(0, len(text), DOCUMENT_BYTES):
    tokens = [*text[start : start + DOCUMENT_BYTES], END_OF_DOCUMENT]
    builder.add_document(torch.tensor(tokens), [len(tokens)])
builder.finalize(f"{prefix}.idx")
