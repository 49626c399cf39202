import pytest
import torch

from recognition import InputError, distributed


@pytest.mark.parametrize(("total", "parts"), [(10, 4), (9, 3), (2, 3), (93431, 8)])
def test_shards_are_contiguous_and_balanced(total, parts):
    shards = [distributed.balanced_shard(total, parts, part) for part in range(parts)]
    assert [item for shard in shards for item in range(shard.start, shard.stop)] == [*range(total)]
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def gather_uneven():
    rank = distributed.rank()
    rows = distributed.gather_rows(torch.full((rank, 2), rank))
    return [part.tolist() for part in rows], distributed.gather_json({"é": rank})


def test_gathers_take_uneven_and_empty_parts(ranks):
    for rows, values in ranks(3, gather_uneven):
        assert rows == [[], [[1, 1]], [[2, 2], [2, 2]]]
        assert values == [{"é": 0}, {"é": 1}, {"é": 2}]


def fail_on_rank_one():
    with pytest.raises(InputError) as caught, distributed.failing_together():
        if distributed.rank() == 1:
            raise InputError("only rank 1 saw this")
    return str(caught.value)


def test_an_error_on_one_rank_reaches_all(ranks):
    assert ranks(3, fail_on_rank_one) == ["only rank 1 saw this"] * 3
