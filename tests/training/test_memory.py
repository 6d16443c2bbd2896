"""A rank's peak, counted in bytes of live tensors, on a model whose weights outweigh its activations."""

import json
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ranks import on_ranks
from tests.training.runs import ADAM, _pretrain, words

MODEL = f"""
    --num-layers 8 --hidden-size 192 --kv-channels 64 --num-attention-heads 3 --ffn-hidden-size 768
    --disable-bias-linear --micro-batch-size 1 --seq-length 4 --eval-iters 0 {ADAM}
"""
WEIGHT_BYTES = 4 * 8 * 12 * 192**2
# Copies of the fp32 weights that a rank must hold, by stage: those that it holds whole, and those that it shares.
# They are the weights, two moments, the gradients and, at stages 1 and 2, the master weights. In the update, stages
# 1 to 3 also flatten a copy of their share of the gradients.
COPIES = {
    "loading": {0: (3, 0), 1: (1, 3), 2: (1, 3), 3: (0, 4)},
    "training": {0: (4, 0), 1: (2, 4), 2: (1, 5), 3: (0, 5)},
    "saving": {0: (3, 0), 1: (1, 3), 2: (1, 3), 3: (0, 4)},
}
BUFFERS = 0.5  # copies of the weights, for everything else


class LiveTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.bytes, self.peak, self.peaks = {}, 0, 0, {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        # A storage that cannot be resized is borrowed, as a mapped file is.
        if id(storage) not in self.live and storage.resizable():
            self.live[id(storage)] = storage.nbytes()
            self.bytes += storage.nbytes()
            self.peak = max(self.peak, self.bytes)
            weakref.finalize(storage, self._forget, id(storage))

    def _forget(self, key):
        size = self.live.pop(key)
        self.bytes -= size

    @contextmanager
    def phase(self, name, owner, method):
        original = getattr(owner, method)

        def watched(*args, **kwargs):
            self.peak = 0
            result = original(*args, **kwargs)
            self.peaks[name] = max(self.peaks.get(name, 0), self.peak / WEIGHT_BYTES)
            return result

        with mock.patch.object(owner, method, watched):
            yield


def peaks_of_run(argv):
    """By phase, in copies of the weights."""
    from megatron.training.loop import Trainer
    from megatron.training.saving import Saver

    with (
        LiveTensors() as tensors,
        tensors.phase("loading", Trainer, "__init__"),
        tensors.phase("training", Trainer, "step"),
        tensors.phase("saving", Saver, "save"),
    ):
        _pretrain(argv)
    return tensors.peaks


@pytest.fixture(scope="module")
def saved(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    on_ranks(1, _pretrain, words(corpus, MODEL, f"--global-batch-size 4 --exit-interval 1 --save {folder}"))
    return folder


def fullest_rank(ranks, corpus, *flags):
    by_rank = on_ranks(ranks, peaks_of_run, words(corpus, MODEL, "--global-batch-size 4", *flags))
    return {phase: max(peaks[phase] for peaks in by_rank) for phase in by_rank[0]}


@pytest.mark.parametrize(("stage", "ranks"), [(0, 1), (1, 4), (2, 4), (3, 2), (3, 4)])
def test_a_rank_holds_little_but_its_share_while_it_resumes_trains_and_saves(stage, ranks, saved, corpus, tmp_path):
    peaks = fullest_rank(ranks, corpus, f"--zero-stage {stage} --load {saved} --save {tmp_path}")
    for phase, by_stage in COPIES.items():
        whole, shared = by_stage[stage]
        needed = whole + shared / ranks
        # The lower bound shows that the count still sees the tensors.
        assert 0.8 * needed <= peaks[phase] <= needed + BUFFERS, (phase, peaks)


def sizes_given_to_deepspeed(argv):
    import deepspeed

    with mock.patch.object(deepspeed, "initialize", side_effect=deepspeed.initialize) as initialize:
        _pretrain(argv)
    return initialize.call_args.kwargs["config"]["zero_optimization"]


def test_the_sizes_that_a_user_gives_are_kept(corpus, tmp_path):
    sizes = {"stage": 3, "max_live_parameters": 1e9, "stage3_max_reuse_distance": 0}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": sizes}))
    flags = (
        f"--num-attention-heads 4 --train-iters 1 --zero-reduce-bucket-size 777 --deepspeed_config {tmp_path}/ds.json"
    )
    (given,) = on_ranks(1, sizes_given_to_deepspeed, words(corpus, ADAM, flags))
    keys = ("reduce_bucket_size", "stage3_max_live_parameters", "stage3_max_reuse_distance")
    assert [given[key] for key in keys] == [777, 10**9, 0]


def all_gathers_in_run(argv):
    import deepspeed

    with mock.patch.object(deepspeed.comm, "all_gather_into_tensor") as all_gather:
        _pretrain(argv)
    return all_gather.call_count


@pytest.mark.skipif(torch.cuda.device_count() >= 2, reason="NCCL gathers in place")
def test_over_gloo_the_new_weights_are_shared_without_an_all_gather(corpus):
    """gloo's copy is made within the collective, where `LiveTensors` cannot see it."""
    argv = words(corpus, ADAM, "--num-attention-heads 4 --train-iters 1 --zero-stage 1")
    assert on_ranks(2, all_gathers_in_run, argv) == [0, 0]
