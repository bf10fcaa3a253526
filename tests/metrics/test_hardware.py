import pytest

from scale_bema.metrics import mfu


@pytest.mark.parametrize(
    ("name", "precision", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", "bf16", 312),
        ("NVIDIA A100 80GB PCIe", "fp32", 19.5),
        ("NVIDIA H100 80GB HBM3", "bf16", 1979 / 2),
        ("NVIDIA H100 PCIe", "fp16", 1513 / 2),
        ("NVIDIA GH200 480GB", "bf16", 1979 / 2),
        ("NVIDIA L4", "bf16", 121),
        ("NVIDIA L40S", "bf16", 362.05),
        ("AMD Instinct MI300X", "bf16", 1307.4),
    ],
)
def test_a_share_of_the_dense_peak(name, precision, tflops):
    assert mfu(0.4 * tflops * 1e12, name, precision) == pytest.approx(0.4)


@pytest.mark.parametrize(
    "name", ["cpu", "", "NVIDIA RTX A1000", "NVIDIA A10G", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"]
)
def test_unknown_hardware(name):
    assert mfu(1e12, name, "bf16") is None


def test_unknown_precision():
    assert mfu(1e12, "NVIDIA H200", "fp8") is None
