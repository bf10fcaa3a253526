"""What the entry does before Megatron is imported."""

import os

import pytest

from scale_bema.pretrain_gpt.entry import set_cuda_connections

NAME, TP = "CUDA_DEVICE_MAX_CONNECTIONS", "--tensor-model-parallel-size 2"


@pytest.mark.parametrize(
    ("flags", "users", "expected"),
    [
        (f"--num-layers 2 {TP} --bema", None, "1"),
        ("--context-parallel-size=2", None, "1"),
        (TP, "32", "32"),
        ("--pipeline-model-parallel-size 2", None, None),
        (f"{TP} --tensor-model-parallel-size 1", None, None),
        (f"{TP} --use-torch-fsdp2", None, None),
        (f"{TP} --use-megatron-fsdp", None, None),
        (f"{TP} --overlap-moe-expert-parallel-comm", None, None),
        (f"{TP} --pipeline-model-parallel-comm-backend ucc", None, None),
    ],
)
def test_one_connection_only_where_megatron_demands_it(flags, users, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {NAME: users} if users else {})
    set_cuda_connections(flags.split())
    assert os.environ.get(NAME) == expected
