"""Collectives on Python objects, among real ranks."""

import operator
import time
import warnings
from datetime import timedelta

import pytest
import torch.distributed as dist

from scale_bema.parallel import ranks
from tests.ranks import run_ranks


def merges():
    me = dist.get_rank()
    mine = {f"only {me}": [me], "all": [me]}
    results = [ranks.reduce_dict(mine, operator.add), ranks.reduce_dict(mine)]
    some = dist.new_group([1, 2, 4])
    if me in (1, 2, 4):
        with ranks.use_process_group(some):
            results.append(ranks.reduce_dict(mine, operator.add))
    return results


@pytest.mark.slow
def test_dicts_are_merged_on_the_first_rank_in_rank_order():
    first, second, *others = run_ranks(5, merges, preload="torch.distributed")
    assert list(first[0].items()) == [
        ("only 0", [0]),
        ("all", [0, 1, 2, 3, 4]),
        *((f"only {n}", [n]) for n in range(1, 5)),
    ]
    assert first[1] == first[0] | {"all": [0]}
    assert second == [{}, {}, {"only 1": [1], "all": [1, 2, 4], "only 2": [2], "only 4": [4]}]
    assert not any(map(any, others))


def connects():
    ranks.CONNECT_SECONDS, me = 2, dist.get_rank()
    with ranks.use_process_group(ranks.side_group()):
        time.sleep(3 * me)  # once formed, the group waits as long as any other
        merged = ranks.reduce_dict({me: me})
    if me:
        dist.distributed_c10d._new_process_group_helper = lambda *_, **__: 1 / 0
    with pytest.raises(ZeroDivisionError if me else RuntimeError):
        ranks.side_group()
    dist.barrier()
    return merged


@pytest.mark.slow
def test_a_rank_that_is_lost_while_a_side_group_forms_ends_the_wait():
    assert run_ranks(2, connects, preload="torch.distributed")[0] == {0: 0, 1: 1}


def times_out():
    with warnings.catch_warnings(action="error"):
        side = ranks.side_group()
        ranks.set_timeout_on_all_groups(timedelta(seconds=1))
    if dist.get_rank() == 0:
        with ranks.use_process_group(side), pytest.raises(RuntimeError, match="Timed out"):
            ranks.all_reduce_sum([1])
    else:
        time.sleep(3)


@pytest.mark.slow
def test_timeouts_are_set_without_a_warning():
    run_ranks(2, times_out, preload="torch.distributed")
