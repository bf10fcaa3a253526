"""What Megatron's optimizers store under a master's name."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

from scale_bema.export.weights import open_weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("stored", ["masters", "remainders", "something else"])
def test_a_master_counts_only_if_it_rounds_to_the_weight(stored, tmp_path):
    master = torch.randn(300, 300, generator=torch.Generator().manual_seed(0))
    master[0, :3] = torch.tensor([0, 1, 1 + 2**-8])  # the last lies between two bf16 numbers
    weight, wanted, values = master.bfloat16(), master, master
    if stored == "remainders":  # as Transformer Engine splits it, rounding ties away from zero
        low = master.view(torch.int32) << 16 >> 16
        weight, values = (
            (master.view(torch.int32) - low).view(torch.float32).bfloat16(),
            low.float(),
        )
        # One that lies halfway moves by its last bit, so that torch rounds it the same way.
        wanted = (master.view(torch.int32) + (low == -(2**15))).view(torch.float32)
    elif stored == "something else":
        wanted, values = weight.float(), -0.1 * master.sign()
    dcp.save({"w": weight, "optimizer.state.param.w": values}, checkpoint_id=tmp_path)
    (tmp_path / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    tensor = open_weights(tmp_path, allow_pickle=True).tensors["w"]
    assert tensor.dtype is torch.bfloat16
    read = tensor.read((slice(0, 300), slice(0, 300)))
    assert torch.equal(read, wanted) and torch.equal(read.bfloat16(), weight)
