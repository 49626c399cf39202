from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch

from recognition import InputError, distributed
from recognition.distributed import choose_device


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
    def check():
        if distributed.rank() == 1:
            raise InputError("only rank 1 saw this")

    with pytest.raises(InputError) as caught, distributed.failing_together():
        check()
    return str(caught.value)


def test_an_error_on_one_rank_reaches_all(ranks):
    assert ranks(3, fail_on_rank_one) == ["only rank 1 saw this"] * 3


def test_each_attempt_gets_a_new_name_from_a_store_with_stale_keys():
    store, patience = torch.distributed.HashStore(), timedelta(seconds=60)
    store.set("asking/2", "a worker that died before it joined")

    def join(rank):
        return distributed._name_this_attempt(store, rank, 3, patience)

    with ThreadPoolExecutor(3) as pool:
        first, second = (set(pool.map(join, range(3))) for _ in range(2))
    assert len(first) == len(second) == 1
    assert first != second
    with pytest.raises(InputError, match="Rank 1 did not join"):
        distributed._name_this_attempt(store, 0, 3, timedelta(seconds=0.1))


def test_a_driver_that_is_too_old_is_named(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(InputError, match=r"driver 580 or newer.*train\.device=cpu"):
        choose_device("auto", for_training=True)
    with pytest.raises(InputError, match="driver 580"):
        choose_device("cuda")
    assert choose_device("cpu", for_training=True) == choose_device("auto") == torch.device("cpu")
    assert caplog.text.count("driver 580") == 1


def test_a_gpu_that_pytorch_has_no_code_for_is_named(monkeypatch, caplog):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_arch_list": ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_120"],
        "get_device_name": "Tesla V100-SXM2-32GB",
        "get_device_capability": (7, 0),
    }
    for name in answers:
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: answers[name])
    with pytest.raises(InputError, match=r"V100.* is sm_70.* needs sm_75.*train\.device=cpu"):
        choose_device("auto", for_training=True)
    assert choose_device("auto").type == "cpu"
    assert "sm_70" in caplog.text
    answers["get_device_capability"] = (7, 5)
    assert choose_device("auto").type == "cuda"


def test_apples_gpu_is_not_passed_over_in_silence(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device("cpu") == choose_device("auto") == torch.device("cpu")
    assert caplog.text.count("Apple's GPU") == 1
