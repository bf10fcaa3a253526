"""The kernels, and state on the host. They need only torch, with the triton that comes with it."""

import gc

import numpy as np
import pytest
import torch

from scale_bema import BEMAConfig, attach
from scale_bema.averaging import kernels, placement
from scale_bema.errors import NonFiniteError
from tests import oracle
from tests.averaging.kernel_cases import arithmetic
from tests.averaging.scripted import read, scripted
from tests.gpu import PRETEND, waits

OFFLOADS = [None, "theta0", "all"]


@pytest.fixture(params=["triton", "torch"])
def path(request, monkeypatch):
    monkeypatch.setenv("SCALE_BEMA_TRITON", str(int(request.param == "triton")))
    monkeypatch.setattr(kernels, "DEVICE_CHUNK", 1000)
    kernels.why_not_fused.cache_clear()
    reason = kernels.why_not_fused(torch.device("cuda", 0))
    assert (reason is None) == (request.param == "triton"), reason
    yield
    kernels.why_not_fused.cache_clear()


def test_the_kernels_arithmetic():
    arithmetic("cuda")


def test_the_kernels_reach_the_end_of_a_huge_tensor():
    """Past 2³¹ elements, which takes 13 GB, except on a small card and in Triton's interpreter."""
    from scale_bema.averaging import triton_kernels

    size = 5000 + (0 if PRETEND else min(2**31, torch.cuda.mem_get_info()[0] // 7))
    state = torch.zeros(size, device="cuda")
    weights = torch.zeros(size, dtype=torch.bfloat16, device="cuda")
    weights[-1] = 8
    triton_kernels.update(state, [weights], 0.0, 0.25)
    triton_kernels.read_into(weights, [state], 0.0, torch.zeros((), device="cuda"))
    assert weights[-2:].tolist() == [0, 2]


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", ["bema", "ouema", "dema", "power"])
def test_steps_do_not_wait_for_the_device_and_match_the_oracle(method, dtype, offload, tmp_path):
    values = torch.randn(6, 2500, generator=torch.Generator().manual_seed(0)).to("cuda", dtype)
    settings = {"update_freq": 1, "method": method, "gamma": 2}
    model, optimizer, bema = scripted(values[0], offload=offload, **settings)
    with waits() as found:
        for row in values[1:]:
            optimizer.step([row])
    assert not found
    bema.save(tmp_path / "state")
    bema.load(tmp_path / "state")
    expected = oracle.average([{"w": row.double().cpu()} for row in values], **settings)["w"]
    actual = read(model, bema)[0].double().cpu()
    np.testing.assert_allclose(actual, expected, rtol=torch.finfo(dtype).eps, atol=5e-6)
    assert torch.equal(model[0], values[-1])


def test_the_next_step_does_not_overtake_an_offloaded_update():
    """The transfer takes far longer than the step, which would overwrite weights not yet read."""
    start = torch.zeros(1 << (12 if PRETEND else 26), device="cuda")
    model, optimizer, bema = scripted(start, offload="all", update_freq=1, decay=0.5, method="ema")
    for value in torch.tensor([16.0, 0.0, 16.0, 0.0], device="cuda"):
        optimizer.step([value])
    assert read(model, bema)[0].unique().tolist() == [5]


@pytest.mark.parametrize(("offload", "bytes_per_element"), [(None, 12), ("theta0", 8), ("all", 0)])
def test_state_on_the_device(offload, bytes_per_element):
    layer = torch.nn.Linear(4096, 4096, bias=False, device="cuda")
    optimizer = torch.optim.SGD(layer.parameters())
    before = torch.cuda.memory_allocated()
    attach(layer, BEMAConfig(), optimizer=optimizer, offload=offload)
    assert torch.cuda.memory_allocated() - before <= bytes_per_element * 4096**2


def test_divergence_is_reported_by_a_later_step():
    _, optimizer, _ = scripted(torch.ones(3, device="cuda"), update_freq=1)
    ruined = torch.full([3], torch.nan, device="cuda")
    optimizer.step([ruined])
    torch.cuda.synchronize()
    with pytest.raises(NonFiniteError, match="after step 1"):
        optimizer.step([ruined])


def test_pinned_state_takes_no_more_than_its_size(monkeypatch):
    """torch's allocator would take 8 MiB for this."""
    images = torch.randn(1, 2**10 + 1, 32, 32, device="cuda").to(memory_format=torch.channels_last)
    gc.collect()  # or the state of earlier checks could be released here
    released = []
    monkeypatch.setattr(placement._Pages, "__del__", noting(placement._Pages.__del__, released))
    on_host = placement.host_like(images, torch.float32).copy_(images)
    assert on_host.is_pinned() and on_host.stride() == images.stride()
    assert torch.equal(on_host, images.cpu())
    del on_host
    assert released == [images.nbytes]


def noting(release, sizes):
    return lambda pages: (sizes.append(len(pages)), release(pages))
