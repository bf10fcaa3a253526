import sys
from pathlib import Path

WHEEL = Path(sys.prefix, "transformer_engine")
"""Where `make test-megatron` puts Transformer Engine, so that the other tests run without it."""
