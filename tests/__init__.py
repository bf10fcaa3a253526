from pathlib import Path

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests/compatibility/samples"
