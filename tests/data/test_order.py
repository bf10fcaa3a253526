import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.data import Order
from scale_bema.errors import InputError

orders = st.builds(Order, st.integers(1, 30), st.integers())


@given(orders, st.integers(0, 10**12))
def test_an_epoch_holds_every_example_once(order, epoch):
    assert sorted(order.take(epoch * order.size, order.size)) == list(range(order.size))


@given(orders, st.lists(st.integers(0, 70), max_size=6))
def test_batch_sizes_and_restarts_do_not_change_the_stream(order, counts):
    taken = []
    for count in counts:
        taken += Order(order.size, order.seed).take(len(taken), count)
    assert taken == order.take(0, sum(counts))


def test_each_seed_and_epoch_has_its_own_shuffle():
    shuffles = {tuple(Order(20, s).take(20 * epoch, 20)) for s in range(4) for epoch in range(4)}
    assert len(shuffles) == 16


def test_the_order_depends_on_shake_alone():
    """A stored position means the same examples in every release."""
    stream = hashlib.shake_128(b"order 1, seed 7, epoch 2").digest(8 * 50)
    expected = sorted(range(50), key=lambda i: int.from_bytes(stream[8 * i : 8 * i + 8], "little"))
    assert Order(50, 7).take(100, 50) == expected


def test_impossible_requests_are_refused():
    with pytest.raises(InputError, match="at least one example"):
        Order(0, 0)
    with pytest.raises(InputError, match="cannot be negative"):
        Order(3, 0).take(-1, 2)
