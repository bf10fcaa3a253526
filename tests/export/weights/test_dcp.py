import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

from scale_bema.export.tensors import read_whole
from scale_bema.export.weights import open_weights


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_that_python_3_13_wrote(tmp_path):
    dcp.save({"model": {"weight": torch.arange(3.0)}}, checkpoint_id=tmp_path)
    metadata = tmp_path / ".metadata"
    as_text = pickle.dumps(pickle.loads(metadata.read_bytes()), protocol=2)
    metadata.write_bytes(as_text.replace(b"cpathlib\n", b"cpathlib._local\n"))
    assert b"pathlib._local" in metadata.read_bytes()
    weights = open_weights(tmp_path, allow_pickle=True)
    assert read_whole(weights.tensors["weight"]).tolist() == [0, 1, 2]
