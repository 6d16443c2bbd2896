"""A seed gives the weights of the block-by-block definition, bit for bit, however they are drawn."""

import hashlib
import os
import threading
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from megatron.model import GPTModel
from megatron.parallel import Mesh, launch, random_blocks
from megatron.parallel.initialization import Initializer
from megatron.parallel.slices import Layout, Slice, parameter_layouts
from tests.models import GPT, LLAMA


def defined(seed, std, part):
    """The whole logical tensor, and then the slice."""
    length, width, blocks = part.shape[part.dim], part.shape[1 - part.dim], []
    for start in range(0, length, 256):
        digest = hashlib.blake2b(repr((seed, part.name, start)).encode(), digest_size=8).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest) >> 1)
        blocks.append(torch.empty(min(256, length - start), width, device="cpu").normal_(0, std, generator=generator))
    return torch.cat(blocks)[part.span.start : part.span.stop].movedim(0, part.dim)


def next_seed():
    with torch.random.fork_rng([]):
        return int(torch.randint(2**62, (), device="cpu"))


@pytest.fixture
def drawing_threads(monkeypatch):
    """The thread that drew each block."""
    threads, draw = [], random_blocks.Block.draw

    def noted(block, buffer):
        threads.append(threading.current_thread())
        return draw(block, buffer)

    monkeypatch.setattr(random_blocks.Block, "draw", noted)
    monkeypatch.setattr(launch, "own_cores", lambda: 3)
    return threads


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dim", [0, 1])
def test_threads_draw_the_defined_values_for_slices_that_cut_blocks(dim, dtype, device, drawing_threads):
    shape = (2001, 333) if dim == 0 else (333, 2001)
    spans = {"a": range(100, 1900), "none": range(300, 300), "b": range(256, 2001), "c": range(7, 9)}
    parts = [Slice(name, shape, dim, span) for name, span in spans.items()]
    seed = next_seed()
    with torch.inference_mode():  # which the threads are not in
        tensor = Initializer(seed).normal(Layout(parts, sharded=True, length=3600), 0.02, dtype)
    expected = torch.cat([defined(seed, 0.02, part) for part in parts], dim).to(dtype)
    values, padding = tensor.cpu().split([3547, 53], dim)
    assert tensor.device == device
    assert torch.equal(values, expected)
    assert not padding.any()
    assert len(drawing_threads) == 8 + 7 + 1
    assert threading.current_thread() not in drawing_threads


@pytest.mark.parametrize("config", [GPT, LLAMA], ids=["gpt", "llama"])
def test_a_small_model_gets_the_defined_weights_without_a_thread(config, drawing_threads):
    seed = next_seed()
    model = GPTModel(replace(config, vocab_size=601, ffn_hidden_size=300), mesh=Mesh.single())
    for parameter, layout in parameter_layouts(model):
        for part, view in layout.views(parameter):
            if view.dim() == 2:
                std = 0.02 / (2 * config.num_layers) ** 0.5 if part.dim == 1 else 0.02
                assert torch.equal(view, defined(seed, std, part)), part.name
    assert set(drawing_threads) == {threading.current_thread()}


def test_nothing_is_drawn_for_tensors_without_memory(drawing_threads):
    layout = Layout([Slice.whole("a", 4096, 4096)], sharded=False)
    with torch.device("meta"):
        assert Initializer(0).normal(layout, 1, torch.bfloat16).is_meta
    with FakeTensorMode():
        assert Initializer(0).normal(layout, 1, torch.bfloat16).shape == (4096, 4096)
    assert not drawing_threads


@pytest.mark.parametrize(("allowed", "neighbours", "share"), [(64, 1, 64), (64, 8, 8), (4, 8, 4), (64, 100, 1)])
def test_a_rank_takes_its_share_of_the_cores(allowed, neighbours, share, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(neighbours))
    assert launch.own_cores() == share
