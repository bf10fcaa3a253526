"""Model FLOPs utilisation: the share of a device's published peak that training reaches."""

import re

# Dense TFLOP/s from the makers' data sheets, as (16-bit, fp32). Sheets that quote a figure "with
# sparsity" are halved. fp32 is without TF32, as PyTorch multiplies matrices by default. The first
# pattern that matches the device's name counts.
_PEAK_TFLOPS: dict[str, tuple[float, float]] = {
    r"H[12]00 NVL": (835.5, 60),
    r"H100 PCIe": (756.5, 51),
    r"H100|G?H200": (989.5, 67),
    r"GB200": (2500, 80),
    r"B200": (2250, 75),
    r"A100": (312, 19.5),
    r"A40": (149.7, 37.4),
    r"A30": (165, 10.3),
    r"A10": (125, 31.2),
    r"L40S": (362.05, 91.6),
    r"L40": (181.05, 90.5),
    r"L4": (121, 30.3),
    r"MI300X|MI325X": (1307.4, 163.4),
}


def mfu(flops_per_second_per_device: float, device_name: str, precision: str) -> float | None:
    """A fraction of 1, or None where the peak is not known.

    `device_name` is that of `torch.cuda.get_device_name()`, and `precision` is fp32, bf16 or fp16.
    """
    column = {"bf16": 0, "fp16": 0, "fp32": 1}.get(precision)
    # A MIG slice has the name of the whole card and a part of its speed.
    if column is None or "MIG" in device_name:
        return None
    for pattern, peaks in _PEAK_TFLOPS.items():
        if re.search(rf"\b(?:{pattern})\b", device_name, re.IGNORECASE):
            return flops_per_second_per_device / (peaks[column] * 1e12)
    return None
