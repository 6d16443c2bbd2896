import numpy as np
import pytest

from megatron.data.packing import plan_rows
from megatron.training.finetuning.splits import Split, divide


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_has_each_item_once_in_rows_that_fit_and_equally_many_on_each_rank(seed):
    rng = np.random.default_rng(seed)
    capacity, ranks = int(rng.integers(5, 200)), int(rng.integers(1, 6))
    tokens = rng.integers(1, 1.2 * capacity, rng.integers(1, 40))
    plan = plan_rows(tokens, tokens**1.5, capacity, ranks)
    rows = [row for own in plan for row in own]
    assert sorted(item for row in rows for item in row) == list(range(len(tokens)))
    assert all(tokens[row].sum() <= capacity or len(row) == 1 for row in rows)
    assert [len(own) for own in plan] == [len(plan[0])] * ranks


def test_mixed_lengths_leave_rows_nearly_full_and_ranks_nearly_even():
    tokens = np.random.default_rng(0).lognormal(5.5, 0.9, 256).astype(np.int64).clip(8, 2048)
    costs = tokens * (1000.0 + tokens)
    plan = plan_rows(tokens, costs, 2048, 4)
    work = [sum(costs[row].sum() for row in own) for own in plan]
    assert max(work) < 1.02 * np.mean(work)
    assert tokens.sum() > 0.8 * 2048 * 4 * len(plan[0])


class Numbered:
    lengths = np.ones((50, 1))


def test_each_epoch_has_every_record_once_in_an_order_of_its_own():
    split = Split(Numbered(), seed=3)
    first, second = split.take(0, 50), split.take(50, 50)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert split.take(47, 6) == first[47:] + second[:3]
    assert Split(Numbered(), seed=4).take(0, 50) != first


def test_the_splits_share_no_record_and_do_not_depend_on_the_seed():
    parts, again = ([split.indices.tolist() for split in divide(Numbered(), "8,1,1", seed)] for seed in (1, 2))
    assert parts == again
    assert list(map(len, parts)) == [40, 5, 5]
    assert sorted(index for part in parts for index in part) == list(range(50))
