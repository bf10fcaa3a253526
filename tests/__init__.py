import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests/compatibility/samples"
DEVICE = "cuda" if os.environ.get("SCALE_BEMA_TEST_GPU") else "cpu"
