import multiprocessing
import os
from itertools import islice, product

import numpy as np
import pytest
import torch

from megatron.config.run import DataConfig
from megatron.data.loader import build_datasets, micro_batches
from megatron.errors import UsageError
from tests.data import files

SAMPLERS = [{}, {"dataloader_type": "cyclic"}, {"dataloader_type": "cyclic", "data_sharding": False}]


def stream(size=11, *, consumed=0, batch=2, rank=0, ranks=2, num_workers=0, **options):
    dataset = [{"text": np.full(3, position)} for position in range(size)]
    config = DataConfig(seq_length=2, num_workers=num_workers, **options)
    return micro_batches(
        dataset, config, consumed_samples=consumed, micro_batch_size=batch, dp_rank=rank, dp_size=ranks
    )


def positions(steps, **options):
    return [batch["text"][:, 0].tolist() for batch in islice(stream(**options), steps)]


def permutation(size, epoch):
    return torch.randperm(size, generator=torch.Generator().manual_seed(epoch))


def test_single_deals_blocks_in_order_and_wraps_around():
    assert positions(4, rank=0) == [[0, 1], [4, 5], [8, 9], [1, 2]]
    assert positions(4, rank=1) == [[2, 3], [6, 7], [10, 0], [3, 4]]


def test_cyclic_permutes_each_ranks_shard_by_the_epoch():
    expected = torch.cat([10 + permutation(10, epoch) for epoch in (0, 1)])
    assert positions(10, size=23, rank=1, dataloader_type="cyclic") == expected.view(-1, 2).tolist()


def test_unsharded_cyclic_deals_out_one_permutation_and_keeps_ranks_in_step():
    for rank in (0, 1):
        expected = torch.cat([permutation(11, epoch)[rank:10:2] for epoch in (0, 1)])
        assert positions(10, batch=1, rank=rank, **SAMPLERS[2]) == expected.view(-1, 1).tolist()


@pytest.mark.parametrize("options", SAMPLERS)
def test_a_resumed_stream_continues_the_uninterrupted_one(options):
    for rank, done in product((0, 1), range(7)):
        assert positions(4, consumed=4 * done, rank=rank, **options) == positions(done + 4, rank=rank, **options)[done:]


@pytest.mark.parametrize(("options", "num_workers"), list(product(SAMPLERS[:2], (0, 2))))
def test_loading_leaves_the_global_generator_alone(options, num_workers):
    before = torch.get_rng_state()
    positions(8, num_workers=num_workers, **options)
    assert torch.equal(torch.get_rng_state(), before)


def test_workers_give_the_same_batches_escape_group_signals_and_stop_on_close(tmp_path):
    config = DataConfig(seq_length=6, data_path=(files.write(tmp_path / "a", files.documents(30)),), num_workers=2)
    dataset = build_datasets(config, (12, 0, 0), seed=1)[0]
    others = set(multiprocessing.active_children())
    batches = micro_batches(dataset, config, consumed_samples=0, micro_batch_size=3, dp_rank=0, dp_size=1)
    read = torch.cat([batch["text"] for batch in islice(batches, 4)])
    assert read.dtype == torch.int64
    assert read.tolist() == [dataset[index]["text"].tolist() for index in range(12)]
    workers = set(multiprocessing.active_children()) - others
    assert [worker.daemon and os.getpgid(worker.pid) != os.getpgrp() for worker in workers] == [True, True]
    batches.close()
    assert not any(worker.is_alive() for worker in workers)


def test_cyclic_refuses_a_dataset_smaller_than_one_step_before_the_first_batch():
    with pytest.raises(UsageError, match="the dataset has 3"):
        stream(3, dataloader_type="cyclic")
