"""What a GPU would be asked to do, checked without one."""

import random
from dataclasses import replace

import pytest
import torch

from megatron.kernels import Dropout, Mask, attention, tiles
from megatron.kernels.backends import Request, packing
from megatron.kernels.backends.varlen import VarlenFlash
from megatron.parallel import Mesh
from tests import reference
from tests.kernels.emulated_cuda import EFFICIENT, FLASH, VARLEN, on_an_ampere
from tests.kernels.test_attention import assert_all_match, check_against_float64, random_mask, results, strided
from tests.models import with_heads
from tests.parallel.test_fpdt import chunked
from tests.parallel.test_layouts import check_training, in_layout

CPU = torch.device("cpu")


def packed_pairs(packs, batch, queries, keys):
    """How often the launches would compute each pair, as [b, queries, keys]."""
    counts = torch.zeros(batch, queries, keys, dtype=torch.long)
    for pack in packs:
        documents = [
            torch.arange(length * batch)[tokens.places].split(tokens.bounds.diff().tolist())
            for tokens, length in ((pack.queries, queries), (pack.keys, keys))
        ]
        for own, other in zip(*documents, strict=True):
            (row,) = (torch.cat([own, other]) % batch).unique()
            window = None if pack.reach < 0 else pack.reach + 1
            seen = reference.visibility(len(own), len(other), None, pack.causal, window)[0, 0]
            counts[row, own[:, None] // batch, other // batch] += seen
    return counts


@pytest.mark.parametrize("seed", range(4))
def test_packs_hold_each_visible_pair_once_for_any_block_of_a_mask(seed, monkeypatch):
    rng, planned = random.Random(seed), 0
    for _ in range(150):
        monkeypatch.setattr(packing, "MOST_DOCUMENTS", rng.choice([2, 512]))
        batch, length = rng.randint(1, 3), rng.randint(1, 30)
        mask = replace(random_mask(rng, batch, 1, length, length)[0], explicit=None)
        visible = reference.visibility(length, length, mask.key_segments, mask.causal, mask.window)
        cuts = [0, *sorted(rng.sample(range(1, length), min(length - 1, rng.randint(0, 2)))), length]
        rows, columns = (range(cuts[i], cuts[i + 1]) for i in rng.choices(range(len(cuts) - 1), k=2))
        packs = packing.plan(mask.block(rows, columns), batch, len(rows), len(columns), CPU)
        if packs is None:
            assert mask.window is not None, "without a window, any documents and padding can be packed"
            continue
        planned += 1
        expected = visible[:, 0, rows.start : rows.stop, columns.start : columns.stop].expand(batch, -1, -1)
        assert torch.equal(packed_pairs(packs, batch, len(rows), len(columns)), expected.long())
    assert planned > 100


@pytest.mark.parametrize("backend", ["auto", "varlen-flash", "efficient"])
def test_any_strides_and_any_mask_stay_fused_and_give_the_reference(backend, monkeypatch):
    rng = random.Random(backend)
    with on_an_ampere(flash_takes_fp32=backend != "efficient") as calls:
        for _ in range(40):
            monkeypatch.setattr(tiles, "BLOCK", rng.choice([11, 512]))
            batch, groups, size, keys = rng.randint(1, 3), rng.randint(1, 2), rng.choice([5, 8, 16]), rng.randint(1, 24)
            heads, queries = groups * rng.randint(1, 2), rng.choice([keys, keys, 1, rng.randint(1, keys)])
            q, grad, k, v = (
                strided(rng, (n, batch, h, size)) for n, h in [(queries, heads)] * 2 + [(keys, groups)] * 2
            )
            mask, visible, bias = random_mask(rng, batch, heads, queries, keys)
            check_against_float64(q, k, v, grad, mask, visible, backend, bias)
    assert set(calls) >= set(EFFICIENT if backend == "efficient" else VARLEN | EFFICIENT)


@pytest.mark.parametrize("window", [None, 5])
def test_documents_padding_and_a_window_take_one_launch_each_way(window):
    segments = torch.tensor([[0] * 3 + [1] * 17, [1] * 9 + [2] * 2 + [3] * 7 + [0] * 2])
    q, k, v, grad = torch.randn(4, 20, 2, 2, 8)
    mask, visible = Mask(True, 0, window, segments, segments), reference.visibility(20, 20, segments, True, window)
    with on_an_ampere(flash_takes_fp32=True) as calls:
        check_against_float64(q, k, v, grad, mask, visible, "auto")
    assert calls == dict.fromkeys(VARLEN, 1)


@pytest.mark.parametrize("backend", ["varlen-flash", "cuda-flash", "efficient"])
def test_backward_is_given_the_dropout_state_of_its_own_launch(backend, monkeypatch):
    monkeypatch.setattr(packing, "MOST_DOCUMENTS", 1)
    segments = torch.tensor([[1] * 7 + [2] * 7 + [0] * 2])
    q, k, v, grad = torch.randn(4, 16, 1, 2, 16)
    identity, visible = torch.eye(16)[:, None, None].expand_as(v), reference.visibility(16, 16, segments)

    def ours(*tensors):
        return attention(*tensors, Mask(True, 0, None, segments, segments), dropout=Dropout(0.5, 3), backend=backend)

    with on_an_ampere(flash_takes_fp32=True):
        kept, mine = ours(q, k, identity) != 0, results(ours, (q, k, v), grad)
    assert not torch.equal(kept[:7, ..., :7], kept[7:14, ..., 7:14])

    def dropped(q, k, v):
        return torch.einsum("qbhk,kbhd->qbhd", reference.attention(q, k, identity.double(), visible) * kept * 2, v)

    assert_all_match(mine, results(dropped, [t.double() for t in (q, k, v)], grad))


def check_fused_training(config, mesh, is_half):
    with on_an_ampere(flash_takes_fp32=is_half) as calls:
        check_training(config, mesh)
    assert set(VARLEN) <= set(calls) <= set(VARLEN | FLASH) if is_half else set(calls) == set(EFFICIENT)


@pytest.mark.parametrize("is_half", [True, False], ids=["flash", "efficient"])
@pytest.mark.parametrize(
    ("ranks", "chunk"), [(1, 0), (2, 0), (1, 5), (2, 6)], ids=["default", "ulysses", "fpdt", "both"]
)
def test_a_packed_and_padded_batch_trains_through_fused_kernels_alone(ranks, chunk, is_half):
    config = with_heads(4, 2, num_layers=1)
    config = chunked(config, chunk) if chunk else config
    if ranks == 1:
        check_fused_training(config, Mesh.single(), is_half)
    else:
        in_layout(check_fused_training, config, 1, ranks, is_half=is_half)


def test_the_private_variable_length_operators_still_take_our_arguments():
    q, k, v = (torch.empty(64, 2, heads, 64, dtype=torch.bfloat16, device="meta") for heads in (4, 2, 2))
    segments = torch.tensor([[1] * 30 + [2] * 34, [0] * 4 + [1] * 60])
    request, kernel = Request(Mask(True, 0, 16, segments, segments), 0.125, None), VarlenFlash()
    output, lse = kernel.forward(request, q, k, v)
    assert (output.shape, lse.shape) == (q.shape, q.shape[:3])
    assert [grad.shape for grad in kernel.backward(request, q, q, k, v, output, lse)] == [q.shape, k.shape, v.shape]
