"""The arithmetic, against published implementations and the float64 oracle."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scale_bema import BEMAConfig, attach
from scale_bema.averaging import kernels
from scale_bema.averaging.kernels import CPU_CHUNK
from scale_bema.errors import InputError, NonFiniteError, UsageError
from tests import oracle
from tests.averaging.scripted import read, scripted

REFERENCE = json.loads(Path(__file__).with_name("reference_averages.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:BEMA has made no update")


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda c: f"{c['method']}{c['settings']}")
def test_equals_trl_and_the_papers_code(case):
    trajectory, seen = REFERENCE["trajectory"], {}
    model, optimizer, bema = scripted(trajectory[0], method=case["method"], **case["settings"])
    for step, weights in enumerate(trajectory[1:], start=1):
        optimizer.step([weights])
        seen[str(step)] = read(model, bema)[0]
    for step, expected in case["weights_at_step"].items():
        np.testing.assert_allclose(seen[step], expected, rtol=0, atol=2e-7)
        past = [{"w": weights} for weights in trajectory[: int(step) + 1]]
        from_oracle = oracle.average(past, case["method"], **case["settings"])["w"]
        np.testing.assert_allclose(from_oracle, expected, rtol=0, atol=1e-11)


@given(
    settings=st.fixed_dictionaries(
        {
            "update_freq": st.integers(1, 4),
            "update_after": st.integers(0, 4),
            "ema_power": st.floats(0, 2),
            "bias_power": st.floats(0, 2),
            "lag": st.floats(1, 20),
            "multiplier": st.floats(0, 3),
            "min_ema_multiplier": st.floats(0, 1),
        }
    ),
    seed=st.integers(0, 2**16),
)
def test_every_read_matches_the_oracle_and_changes_nothing(settings, seed):
    values = np.random.default_rng(seed).normal(size=(11, 3)).astype(np.float32)
    model, optimizer, bema = scripted(values[0], method="bema", **settings)
    for step in range(1, 11):
        optimizer.step([values[step]])
        past = [{"w": row} for row in values[: step + 1]]
        for weights in ("bema", "ema"):
            expected = oracle.average(past, weights, **settings)["w"]
            np.testing.assert_allclose(read(model, bema, weights)[0], expected, rtol=0, atol=2e-6)
        np.testing.assert_array_equal(model[0].detach(), values[step])


@pytest.mark.parametrize("method", ["bema", "ema", "ouema", "dema"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_of_several_chunks_in_torch_alone(dtype, method, monkeypatch):
    monkeypatch.setattr(kernels, "library", lambda: None)
    values = torch.randn(3, 2 * CPU_CHUNK + 3, generator=torch.Generator().manual_seed(0)).to(dtype)
    model, optimizer, bema = scripted(values[0], update_freq=1, method=method)
    optimizer.step([values[1]])
    optimizer.step([values[2]])
    expected = oracle.average([{"w": row.double()} for row in values], method, update_freq=1)["w"]
    torch.testing.assert_close(read(model, bema)[0], torch.from_numpy(expected).to(dtype))


def test_diverged_weights_are_named_and_leave_the_average_alone():
    model, optimizer, bema = scripted([1.0, 2.0], [3.0], update_freq=1)
    optimizer.step([[2.0, 1.0], [4.0]])
    before = read(model, bema, "ema")
    with pytest.raises(NonFiniteError, match=r"^1 holds NaN or infinity after step 2"):
        optimizer.step([[2.0, 1.0], [float("inf")]])
    torch.testing.assert_close(read(model, bema, "ema"), before, rtol=0, atol=0)


def test_a_single_nan_is_noticed_by_every_reader(tmp_path):
    weights = torch.ones(100_000)
    model, optimizer, bema = scripted(weights, update_freq=1)
    optimizer.step([weights])
    bema.save(tmp_path / "state")
    spoiled = weights.clone()
    spoiled[1] = torch.nan
    optimizer.step([spoiled])
    optimizer.step([weights])
    for reader in (
        lambda: read(model, bema),
        lambda: bema.export(tmp_path / "export"),
        lambda: bema.save(tmp_path / "state"),
    ):
        with pytest.raises(NonFiniteError, match=r"^0 holds NaN"):
            reader()
    assert torch.equal(model[0], weights)
    assert [path.name for path in tmp_path.iterdir()] == ["state"]
    bema.load(tmp_path / "state")
    assert torch.equal(read(model, bema)[0], weights)


def test_weights_loaded_after_attach_are_where_the_average_starts():
    model, optimizer, bema = scripted([9.0], update_freq=1)
    model.load_state_dict({"0": torch.tensor([1.0])})
    optimizer.step([[1.0]])
    assert read(model, bema)[0].item() == 1


def test_misuse_is_named():
    model, optimizer, bema = scripted([1.0])
    with pytest.raises(InputError, match="not 'BEMA'"):
        read(model, bema, "BEMA")
    with pytest.raises(InputError, match="optimizer="):
        attach(model, optimizer)
    with pytest.raises(InputError, match=r"deepspeed.initialize"):
        attach(model)
    with pytest.raises(UsageError, match="already attached"):
        attach(model, optimizer=optimizer)
    bema.detach()
    bema.detach()
    with pytest.raises(UsageError, match="detached"):
        read(model, bema)
    assert attach(model, BEMAConfig(), optimizer=optimizer).step == 0
