import sys
from pathlib import Path

NVRX = Path(sys.prefix, "nvrx")
"""Where `make test-megatron` puts nvidia-resiliency-ext, so that the other tests run without it."""
