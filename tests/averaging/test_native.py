"""The C kernels give the very bits of torch's operations, so it never matters which ran."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.averaging import kernels

pytestmark = pytest.mark.skipif(kernels.library() is None, reason="needs x86-64 and a C compiler")

SIZES = st.sampled_from([0, 1, 7, 64, 1003])


def draw(count, size):
    """Rows at odd addresses, of very different magnitudes."""
    generator = torch.Generator().manual_seed(size)
    values = torch.randn(count, size, generator=generator)
    return list(values * 10 ** torch.randn(size, generator=generator).mul(3))


@given(sizes=st.lists(SIZES, max_size=3), beta=st.sampled_from([0, 0.03, 0.499, 0.5, 0.8, 1]))
def test_an_update_equals_lerp(sizes, beta):
    pairs = [draw(2, size) for size in sizes]
    expected = [state.lerp(target, beta) for state, target in pairs]
    states, targets = ([pair[side] for pair in pairs] for side in (0, 1))
    assert kernels.NativeUpdater(states).lerp(targets, beta)
    torch.testing.assert_close(states, expected, rtol=0, atol=0)


@given(
    size=SIZES,
    alpha=st.sampled_from([0, 0.37, -1.9]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_a_read_equals_torchs_and_stays_inside_its_slice(size, alpha, dtype):
    terms, buffer = draw(3 if alpha else 1, size), torch.full([size + 2], 7, dtype=dtype)
    assert kernels.native_read(buffer[1:-1], terms, alpha) is True
    assert torch.equal(buffer[1:-1], kernels.blend(terms, alpha).to(dtype))
    assert buffer[0] == buffer[-1] == 7


@given(size=SIZES, alpha=st.sampled_from([0, 0.37]), edit=st.none() | st.floats(0, 0.999))
def test_rounded_masters_are_replaced_and_edited_ones_are_left_as_they_were(size, alpha, edit):
    master, *terms = draw(4 if alpha else 2, size)
    out = master.bfloat16()
    if edited := edit is not None and size > 0:
        out[int(edit * size)] *= -1
    wanted = out.clone() if edited else kernels.blend(terms, alpha).bfloat16()
    assert kernels.native_replace_rounded(out, master, terms, alpha) is (None if edited else True)
    assert torch.equal(out, wanted)


def test_a_read_may_overwrite_one_of_its_terms():
    terms = draw(3, 1003)
    wanted = kernels.blend(terms, 0.37)
    assert kernels.native_read(terms[1], terms, 0.37) and torch.equal(terms[1], wanted)


def test_an_updater_follows_targets_that_move_or_change():
    states, targets = [torch.zeros(4)], [torch.full([4], 8.0)]
    update = kernels.NativeUpdater(states).lerp
    assert update(targets, 0.5) and update(targets, 0.5)
    states.append(torch.zeros(2))
    assert update([torch.zeros(4), torch.ones(2)], 0.5)
    assert not update([torch.zeros(4).half(), torch.ones(2)], 0.5)
    assert [state.tolist() for state in states] == [[3] * 4, [0.5] * 2]


def test_a_tie_rounds_to_even():
    ties, out = 1 + torch.tensor([1, 3] * 20) / 256, torch.empty(40, dtype=torch.bfloat16)
    kernels.native_read(out, [ties], 0)
    assert out.tolist() == [1, 1 + 4 / 256] * 20


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("place", [0, 100])
def test_one_value_that_is_not_finite_is_reported_and_written(bad, place):
    values, out = torch.ones(101), torch.empty(101, dtype=torch.bfloat16)
    values[place] = bad
    assert kernels.native_read(out, [values], 0) is False
    assert not out[place].isfinite()


@pytest.mark.parametrize(
    "other",
    [torch.ones(4, 3).T, torch.ones(3, 4).half(), torch.ones(3, 5), torch.ones(3, 4).to("meta")],
)
def test_what_the_c_code_cannot_take_is_declined(other):
    ones = torch.ones(3, 4)
    assert not kernels.NativeUpdater([ones]).lerp([other], 0.5)
    assert kernels.native_read(ones, [other], 0) is None
    assert kernels.native_read(other, [ones], 0) is None
