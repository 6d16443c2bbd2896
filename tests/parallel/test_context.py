"""Context parallelism, beyond the pairs of the covering array."""

import weakref
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest
import torch

from megatron.errors import UsageError
from megatron.kernels import Dropout, Mask
from megatron.parallel import Mesh, functional
from megatron.parallel.sequence import ring
from megatron.parallel.sequence.cut import Cut, chunk_lengths, deal_blocks
from tests import reference
from tests.model.test_compile import NOISE, assert_same_steps, counted_graphs
from tests.models import LLAMA, assert_gradients_match, assert_matches, build, expected_weights, sample, with_heads
from tests.parallel.test_fpdt import chunked
from tests.parallel.test_layouts import _on_device, check_cache, check_training
from tests.ranks import on_ranks


def on_context_ranks(check, config, cp, sp=1, **options):
    return on_ranks(cp * sp, _on_device, check, config, 1, sp, options, 1, cp)


@pytest.mark.parametrize(
    ("tokens", "chunk", "sp", "cp"),
    [(29, None, 1, 3), (2, None, 2, 3), (23, 7, 2, 2), (40000, None, 3, 2), (0, None, 2, 2)],
)
def test_a_cut_gives_every_token_to_one_rank_and_is_undone(tokens, chunk, sp, cp):
    cut, whole = Cut.even(chunk_lengths(tokens, chunk), sp, cp), torch.arange(tokens)
    parts = [cut.part(whole, rank) for rank in range(sp * cp)]
    assert list(map(len, parts)) == cut.lengths
    assert all(torch.equal(part, part.sort().values) for part in parts)
    assert torch.equal(torch.cat(parts), cut.by_rank(whole))
    assert torch.equal(cut.in_order(torch.cat(parts)), whole)


def test_a_ranks_part_copies_only_its_own_tokens():
    with mock.patch.object(torch, "cat", wraps=torch.cat) as cat:
        part = Cut.even([24], 2, 2).part(torch.arange(24), 1)
        assert Cut.even([24], 1, 2).part(torch.arange(24), 0).tolist() == [*range(6), *range(18, 24)]
    assert part.tolist() == list(range(18, 24))
    assert [sum(map(len, call.args[0])) for call in cat.call_args_list] == [12]


@pytest.mark.parametrize("ranks", [2, 3, 5, 8])
@pytest.mark.parametrize("tokens", [509, 8192, 100003])
def test_the_busiest_rank_has_within_5_percent_of_the_mean_causal_work(tokens, ranks):
    work = [sum(sum(block) + len(block) for block in blocks) for blocks in deal_blocks(tokens, ranks)]
    assert sum(work) == tokens * (tokens + 1) // 2
    assert max(work) <= 1.05 * sum(work) / ranks


def check_documents(config, mesh):
    """The first rank has no target."""
    model, weights = build(config, mesh), expected_weights(config)
    ids, labels, segments, _ = sample(length=29)
    labels[:, [place for block in deal_blocks(29, 3)[0] for place in block]] = -100
    counted = (labels != -100) & (segments != 0)
    expected = reference.token_losses(reference.gpt(config, weights, ids, segments)[0], labels)[counted].mean()
    loss, _ = model(mesh.split(ids, 1), None, segments, labels=mesh.split(labels, 1), loss_mask=counted)
    assert_matches(loss, expected)
    for result in (loss, expected):
        result.backward()
    mesh.reduce_gradients(model)
    assert_gradients_match(model, weights)


@pytest.mark.parametrize(("cp", "window"), [(1, None), (2, None), (3, None), (3, 5), (3, 14)])
def test_packed_documents_and_windows_do_not_depend_on_the_number_of_ranks(cp, window):
    on_context_ranks(check_documents, replace(LLAMA, attention_window=window), cp)


@pytest.mark.parametrize("length", [1, 2, 13])
def test_one_head_and_a_length_that_does_not_reach_every_rank(length):
    check = check_training if length > 2 else check_logits
    on_context_ranks(check, with_heads(1, 1), 3, length=length)


def check_logits(config, mesh, length):
    model, weights, ids = build(config, mesh), expected_weights(config), sample()[0][:, :length]
    logits, expected = mesh.join(model(mesh.split(ids, 1))[0], 1), reference.gpt(config, weights, ids)[0]
    assert_matches(logits, expected)
    for each in (logits, expected):
        each.sin().mean().backward()
    mesh.reduce_gradients(model)
    assert_gradients_match(model, weights)


@pytest.mark.parametrize("config", [LLAMA, chunked(LLAMA, 4)], ids=["plain", "fpdt"])
def test_the_cache_is_whole_on_three_ranks(config):
    on_context_ranks(check_cache, config, 3)


def check_gradients_through_the_cache(config, mesh):
    model, weights, ids, past, parts = build(config, mesh), expected_weights(config), sample()[0], None, []
    for start, stop in pairwise([0, 7, 13]):
        logits, past = model(mesh.split(ids[:, start:stop], 1), layer_past=past, get_present=True)
        parts.append(mesh.join(logits, 1))
    for logits in (torch.cat(parts, 1), reference.gpt(config, weights, ids)[0]):
        logits.sin().mean().backward()
    mesh.reduce_gradients(model)
    assert_gradients_match(model, weights)


@pytest.mark.parametrize("config", [LLAMA, chunked(LLAMA, 4)], ids=["plain", "fpdt"])
def test_gradients_pass_through_the_cache(config):
    on_context_ranks(check_gradients_through_the_cache, config, 2)


def events_of(mask, tokens=30):
    """What a rank does in one forward and backward pass: the tokens of each message that it sends, and the rest."""
    mesh, events = Mesh(cp=3), []
    kernel = ring.RingAttention(ranks=mesh.cp_group, queries=tokens, keys=tokens, mask=mask)

    def noted(owner, name, describe):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: events.append(describe(*a)) or original(*a, **k))

    with (
        noted(functional, "all_to_all", lambda message, *_: len(message)),
        noted(functional, "wait", lambda *_: "wait"),
        noted(ring, "attention_forward", lambda *_: "attend"),
        noted(ring, "attention_backward", lambda *_: "attend"),
    ):
        kernel(*(torch.randn(tokens // 3, 1, 2, 8, requires_grad=True) for _ in range(3))).sum().backward()
    return events


def sent_forward(events):
    return [event for event in events if isinstance(event, int)][:2]


def test_a_block_that_no_query_sees_is_neither_sent_nor_computed():
    # The blocks of 5 tokens belong to ranks 0 1 2 2 1 0. A window of 5 reaches only into the block before.
    windowed = on_ranks(3, events_of, Mask(window=5))
    assert [sent_forward(events) for events in windowed] == [[5, 0], [5, 5], [0, 5]]
    assert sum(events.count("attend") for events in windowed) == 2 * (6 + 5)

    documents = torch.arange(30)[None] // 5 + 1
    for events in on_ranks(3, events_of, Mask(query_segments=documents, key_segments=documents)):
        assert not any(event for event in events if isinstance(event, int))
        assert events.count("attend") == 2 * 2


def test_every_message_travels_while_a_block_is_computed():
    for events in on_ranks(3, events_of, Mask()):
        starts = [place for place, event in enumerate(events) if isinstance(event, int)]
        waits = [place for place, event in enumerate(events) if event == "wait"]
        assert len(starts) == len(waits) == 2 + 2 + 2  # keys forward, and keys and their gradients backward
        assert all("attend" in events[start:wait] for start, wait in zip(starts, sorted(waits), strict=True))


def most_messages_held():
    """The most ranks whose keys this one has, or is receiving, at one time."""
    mesh, messages, counts, original = Mesh(cp=4), [], [], functional.all_to_all

    def all_to_all(message, *arguments):
        received = original(message, *arguments)
        if received.dtype == torch.bfloat16:  # gradients travel in fp32
            messages.append(weakref.ref(received))
            counts.append(sum(each() is not None for each in messages))
        return received

    kernel = ring.RingAttention(ranks=mesh.cp_group, queries=16, keys=16, mask=Mask())
    with mock.patch.object(functional, "all_to_all", all_to_all):
        kernel(*(torch.randn(4, 1, 2, 8).bfloat16().requires_grad_() for _ in range(3))).sum().backward()
    return max(counts)


def test_a_rank_holds_the_keys_of_at_most_two_others():
    assert on_ranks(4, most_messages_held) == [2] * 4


def check_dropout_gradients():
    """With the masks fixed, the output is linear in the values, so its gradient can be read from the output."""
    mesh = Mesh(cp=2)
    kernel = ring.RingAttention(
        ranks=mesh.cp_group, queries=11, keys=11, mask=Mask(), dropout=Dropout(0.5, mesh.cp_rank)
    )
    query, key, value = (mesh.split(torch.randn(11, 2, 2, 8)).requires_grad_() for _ in range(3))
    output = kernel(query, key, value)
    assert not torch.allclose(output, replace(kernel, dropout=None)(query, key, value))
    output.sum().backward()
    assert_matches(*(mesh.cp_group.all_reduce(each.detach().sum()) for each in (value.grad * value, output)))


def test_backward_drops_what_forward_dropped():
    on_ranks(2, check_dropout_gradients)


def check_compiled(config):
    with counted_graphs():
        assert_same_steps(config, Mesh(cp=2))


@pytest.mark.parametrize(
    "config", [LLAMA, pytest.param(chunked(LLAMA, 5), marks=pytest.mark.slow)], ids=["plain", "fpdt"]
)
def test_compiled_layers_give_the_same_steps(config):
    on_ranks(2, check_compiled, replace(config, **NOISE))


def check_wrong_parts(config, mesh):
    with pytest.raises(UsageError, match=r"under context parallelism they should hold \[4, 4\]; cut the sequence"):
        build(config, mesh)(sample(length=8)[0].split([5, 3], 1)[mesh.cp_rank])


def test_parts_that_mesh_split_would_not_give_are_refused():
    on_context_ranks(check_wrong_parts, LLAMA, 2)
