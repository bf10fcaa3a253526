import re
import runpy

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import ROOT

EXAMPLE = ROOT / "examples" / "trainer_callback.py"


@pytest.mark.slow
def test_the_trainer_example_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), str(tmp_path)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    losses = dict(re.findall(r"(\w+) loss: (\S+)", capsys.readouterr().out))
    assert float(losses["live"]) != float(losses["bema"]) < 4  # 5.55 when untrained
    tokens = AutoTokenizer.from_pretrained(tmp_path / "bema")("the object", return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "bema")
    assert model(**tokens, labels=tokens["input_ids"]).loss < 4
