import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from megatron.config.run import DataConfig
from megatron.data import cache, windows
from megatron.data.loader import build_datasets
from tests.data import files


@pytest.fixture
def prefix(tmp_path):
    return files.write(tmp_path / "a", files.documents(30))


def order(prefix, folder=None, samples=20, seq_length=4, seed=1, split="1"):
    config = DataConfig(seq_length=seq_length, data_path=(prefix,), split=split, data_cache_path=folder and str(folder))
    return [sample["text"].tolist() for sample in build_datasets(config, (samples, 0, 0), seed)[0]]


def test_ranks_with_separate_caches_or_none_agree(prefix, tmp_path):
    assert order(prefix, tmp_path / "rank0") == order(prefix, tmp_path / "rank1") == order(prefix)
    assert not (tmp_path / "index-cache").exists()


def test_a_second_run_builds_nothing(prefix, tmp_path, monkeypatch):
    first = order(prefix, tmp_path / "cache")
    monkeypatch.delattr(windows, "_sample_order")
    assert order(prefix, tmp_path / "cache") == first


def test_changed_settings_or_data_do_not_get_an_old_order(prefix, tmp_path):
    order(prefix, tmp_path / "cache")
    for change in ({"samples": 200}, {"seq_length": 5}, {"seed": 2}, {"split": "1,1"}):
        assert order(prefix, tmp_path / "cache", **change) == order(prefix, **change)
    files.write(prefix, files.documents(30)[::-1])
    assert order(prefix, tmp_path / "cache") == order(prefix)


@pytest.mark.parametrize("kept", [0, 0.02, 0.2, 0.99])
def test_a_truncated_leftover_is_replaced(prefix, tmp_path, kept):
    folder = tmp_path / "cache"
    expected, whole = order(prefix, folder), files.snapshot(folder)
    for name, content in whole.items():
        os.truncate(folder / name, int(kept * len(content)))
        assert order(prefix, folder) == expected
        assert files.snapshot(folder) == whole


def test_a_slow_writer_neither_holds_up_nor_misleads_another_rank(prefix, tmp_path, monkeypatch):
    save, started, overtaken = np.save, threading.Event(), threading.Event()

    def stall_once(file, array):
        if not started.is_set():
            started.set()
            assert overtaken.wait(60)
        save(file, array)

    monkeypatch.setattr(np, "save", stall_once)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(order, prefix, tmp_path / "cache")
        assert started.wait(60)
        fast = order(prefix, tmp_path / "cache")
        overtaken.set()
        assert slow.result() == fast == order(prefix)


def test_a_large_order_is_kept_beside_the_data_unless_that_cannot_be_written(prefix, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cache, "_WORTH_KEEPING", 0)
    folder = tmp_path / "index-cache"
    folder.touch()  # Unlike permissions, a file in the way also stops root.
    unkept = order(prefix)
    assert "--data-cache-path" in caplog.text
    folder.unlink()
    assert order(prefix) == unkept
    assert len(list(folder.iterdir())) == 3
