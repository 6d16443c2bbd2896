"""FPDT against the float64 reference, which knows nothing of chunks. test_layouts.py has it in every layout."""

import random
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from megatron.errors import UsageError
from megatron.execution import chunked_attention
from megatron.kernels.attention import BoundAttention
from megatron.model import GPTModel, ParallelAttention, ParallelTransformerLayer
from megatron.parallel import Mesh
from tests import reference
from tests.model.test_cache import flat
from tests.models import GPT, LLAMA, assert_gradients_match, assert_matches, build, expected_weights, sample, with_heads
from tests.parallel.test_layouts import check_cache, check_packed_documents, check_stack, check_training, in_layout

FULL = {"recompute_granularity": "full"}


def chunked(config, size, offloading=False, **changes):
    fields = {"ds_sequence_parallel_fpdt_chunk_size": size, "ds_sequence_parallel_fpdt_offloading": offloading}
    return replace(config, ds_sequence_parallel_fpdt=True, **fields, **changes)


@pytest.mark.parametrize("seed", range(16))
def test_any_length_and_chunk_size_in_one_process(seed, device):
    rng = random.Random(seed)
    recomputation = rng.choice(
        [
            {},
            FULL,
            {**FULL, "recompute_num_layers": 2},
            {**FULL, "recompute_method": "block"},
            {"recompute_granularity": "selective"},
        ]
    )
    config = chunked(rng.choice([GPT, LLAMA]), rng.choice([1, 3, 4, 7, 64]), seed % 2 == 1, **recomputation)
    check_training(replace(config, checkpoint_in_cpu=rng.random() < 0.3), Mesh.single(), length=rng.randint(6, 16))


@pytest.mark.parametrize("check", [check_training, check_stack, check_cache])
@pytest.mark.parametrize(
    ("config", "tp", "sp"),
    [(chunked(LLAMA, 3, **FULL), 1, 4), (chunked(LLAMA, 6, True, **FULL), 4, 1)],
    ids=["sp4", "tp4"],
)
def test_a_chunk_may_be_shorter_than_the_number_of_ranks(check, config, tp, sp):
    in_layout(check, config, tp, sp, sequence_parallel=tp > 1)


@pytest.mark.parametrize("sp", [1, 2])
@pytest.mark.parametrize("config", [GPT, LLAMA], ids=["gpt", "llama"])
def test_packed_documents_match_their_solo_runs(config, sp):
    in_layout(check_packed_documents, chunked(config, 4), 1, sp)


def check_block(config, mesh, kind):
    block, whole = build(config, mesh, kind), build(replace(config, ds_sequence_parallel_fpdt=False), kind=kind)
    torch.manual_seed(0)
    hidden, grad = torch.randn(2, 32, 2, 32)
    part = mesh.split(hidden).permute(2, 1, 0).contiguous().permute(2, 1, 0).requires_grad_()
    hidden.requires_grad_()
    output, expected = block(part)[0], whole(hidden)[0]
    assert_matches(mesh.join(output), expected)
    output.backward(mesh.split(grad))
    expected.backward(grad)
    assert torch.equal(part, mesh.split(hidden))
    assert_matches(mesh.join(part.grad), hidden.grad)
    mesh.reduce_gradients(block)
    assert block.state_dict().keys() == whole.state_dict().keys()
    for ours, theirs in zip(block.parameters(), whole.parameters(), strict=True):
        assert_matches(ours.grad, theirs.grad)


@pytest.mark.parametrize("sp", [1, 2])
@pytest.mark.parametrize("offloading", [False, True])
@pytest.mark.parametrize("key_values", [8, 2])
@pytest.mark.parametrize("kind", [ParallelTransformerLayer, ParallelAttention])
def test_a_block_leaves_its_strided_input_alone_and_matches_the_unchunked_one(kind, key_values, offloading, sp):
    in_layout(check_block, chunked(with_heads(8, key_values), 8, offloading), 1, sp, kind=kind)


@pytest.mark.parametrize("changes", [{}, FULL], ids=["kept", "recomputed"])
@pytest.mark.parametrize("offloading", [False, True])
def test_gradients_flow_through_a_past_and_a_present(offloading, changes, device):
    config, ids = chunked(LLAMA, 3, offloading, **changes), sample()[0]
    model, weights = build(config), expected_weights(config)
    logits, cache = reference.gpt(config, weights, ids)
    ours, present = model(ids[:, 5:], layer_past=model(ids[:, :5], get_present=True)[1], get_present=True)
    for result, pairs in ((logits[:, 5:], cache), (ours, present)):
        (result.sin().mean() + flat(pairs).sin().mean()).backward()
    assert_gradients_match(model, weights)


@torch.no_grad()
def test_inference_params_work_in_chunks():
    model, ids = build(chunked(LLAMA, 3)), sample()[0]
    params = SimpleNamespace(max_sequence_len=13, max_batch_size=4, batch_size_offset=1, key_value_memory_dict={})
    for start, stop in pairwise([0, 7, 8, 13]):
        params.sequence_len_offset = start
        assert_matches(model(ids[:, start:stop], inference_params=params)[0], build(LLAMA)(ids)[0][:, start:stop])


def check_dropout(config, mesh):
    """A central difference sees the masks of the forward pass alone, so it exposes a backward pass with others."""
    model = build(config, mesh).double()
    ids, labels, segments, loss_mask = sample()

    def loss():
        torch.manual_seed(1)
        return model(mesh.split(ids, 1), None, segments, labels=mesh.split(labels, 1), loss_mask=loss_mask)[0]

    loss().backward()
    mesh.reduce_gradients(model)
    weight, values = model.embedding.position_embeddings.weight, []
    direction = torch.randn(weight.shape, dtype=torch.float64)
    with torch.no_grad():
        for step in (1e-6, -2e-6):
            weight += step * direction
            values.append(loss())
        assert_matches((weight.grad * direction).sum(), (values[0] - values[1]) / 2e-6)
        assert (model.eval() and loss() - values[1]).abs() > 1e-3


@pytest.mark.parametrize("changes", [{}, FULL], ids=["kept", "recomputed"])
@pytest.mark.parametrize(("tp", "sp"), [(1, 1), (2, 2)])
def test_backward_replays_the_dropout_of_every_chunk(tp, sp, changes):
    config = chunked(GPT, 5, True, attention_dropout=0.3, hidden_dropout=0.3, **changes)
    in_layout(check_dropout, config, tp, sp, sequence_parallel=True)


def test_every_chunk_has_its_own_dropout_mask():
    layer = build(chunked(GPT, 4, hidden_dropout=0.5), kind=ParallelTransformerLayer)
    assert len((layer(torch.zeros(16, 1, 32))[0] == 0).view(4, -1).unique(dim=0)) == 4


@pytest.mark.parametrize(("case", "pairs"), [("causal", 10), ("documents", 6), ("padding", 3), ("window", 7)])
def test_pairs_of_chunks_that_the_mask_rules_out_are_skipped(case, pairs, monkeypatch):
    calls = []
    for name in ("forward", "backward"):
        original = getattr(BoundAttention, name)
        monkeypatch.setattr(BoundAttention, name, lambda *a, f=original, **k: calls.append(f) or f(*a, **k))
    mask = {
        "documents": torch.tensor([[1] * 8 + [2] * 8]),
        "padding": torch.tensor([[0] * 8 + [1] * 8]),
        "window": ~reference.visibility(16, 16, window=4),
    }.get(case)
    build(chunked(GPT, 4), kind=ParallelAttention)(torch.randn(16, 1, 32), mask)[0].sum().backward()
    assert len(calls) == 2 * pairs


def check_pieces(config, mesh):
    numbers = torch.arange(11)
    assert mesh.split(numbers, config=config).tolist() == [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10]][mesh.sp_rank]
    model = GPTModel(config, mesh=mesh)
    assert torch.equal(mesh.split(numbers), mesh.split(numbers, config=config))
    with pytest.raises(UsageError, match=r"hold \[8, 3\] tokens, .* should hold \[6, 5\]"):
        model(numbers.split([8, 3])[mesh.sp_rank][None])

    GPTModel(GPT, mesh=mesh)
    with pytest.raises(UsageError, match="config="):
        mesh.split(numbers)
    early = Mesh(sp=2)
    early.split(numbers)
    with pytest.raises(UsageError, match="build the model first"):
        GPTModel(config, mesh=early)


def test_rank_r_holds_piece_r_of_every_chunk_and_another_cut_is_refused():
    in_layout(check_pieces, chunked(GPT, 4), 1, 2)


def test_a_users_gradient_hook_and_dropout_act_once_and_alike_in_both_directions():
    plain, hooked = (build(chunked(GPT, 4, **FULL), kind=ParallelTransformerLayer) for _ in range(2))
    hooked.mlp.dense_4h_to_h.bias.register_hook(lambda grad: grad / 2)
    kept = []
    for layer in (plain, hooked):
        layer.mlp.register_forward_hook(lambda *call: torch.nn.functional.dropout(call[2], 0.5))
        layer.mlp.register_forward_hook(lambda *call: kept.append(call[2] != 0))
        torch.manual_seed(0)
        layer(torch.randn(8, 1, 32))[0].sum().backward()
    in_forward = torch.cat(kept[:2]).sum((0, 1))
    assert torch.equal(plain.mlp.dense_4h_to_h.bias.grad, 2.0 * in_forward)
    assert torch.equal(hooked.mlp.dense_4h_to_h.bias.grad, 1.0 * in_forward)


WATCHED = [
    "embedding",
    "embedding.word_embeddings",
    "embedding.position_embeddings",
    "encoder",
    "encoder.layers.0",
    "encoder.final_layernorm",
    "output_layer",
]


def loss_of(model, mesh, **options):
    ids, labels, segments, loss_mask = sample()
    return model(mesh.split(ids, 1), None, segments, labels=mesh.split(labels, 1), loss_mask=loss_mask, **options)[0]


def check_hooks(config, mesh, hooked_ranks):
    expected = build(config, mesh)
    loss = loss_of(expected, mesh)
    loss.backward()
    for name in WATCHED:
        model, calls = build(config, mesh), []
        if mesh.tp_rank in hooked_ranks:
            model.get_submodule(name).register_forward_hook(lambda _, *call, calls=calls: calls.append(call))
        found = loss_of(model, mesh)
        found.backward()
        assert len(calls) == (mesh.tp_rank in hooked_ranks)
        for inputs, output in calls:
            assert isinstance(inputs[0], torch.Tensor)
            assert isinstance(output[0] if isinstance(output, tuple) else output, torch.Tensor)
        assert_matches(found, loss)
        for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
            assert_matches(ours.grad, theirs.grad)


@pytest.mark.parametrize(
    ("tp", "sequence_parallel", "offloading", "hooked_ranks"),
    [(1, True, False, [0]), (2, True, True, [0, 1]), (2, True, False, [0]), (2, False, False, [1])],
    ids=["one process", "every rank", "one rank, sequence parallel", "one rank"],
)
def test_a_hook_between_the_layers_sees_whole_tensors_once_and_changes_no_result(
    tp, sequence_parallel, offloading, hooked_ranks
):
    in_layout(check_hooks, chunked(GPT, 5, offloading), tp, 1, sequence_parallel, hooked_ranks=hooked_ranks)


def check_each_loss(config, mesh):
    ids, labels, segments, _ = sample()
    model = build(config, mesh)
    if mesh.tp_rank == 0:
        model.output_layer.register_forward_hook(lambda *_: None)
    logits, _ = reference.gpt(config, expected_weights(config), ids, segments)
    assert_matches(model(ids, None, segments, labels=labels)[0], reference.token_losses(logits, labels))


def test_a_hooked_output_layer_gives_the_losses_in_the_tokens_order():
    in_layout(check_each_loss, chunked(GPT, 5), 2, 1, sequence_parallel=True)


def test_the_embedding_drops_what_it_drops_without_fpdt():
    config = replace(GPT, embedding_dropout=0.5, hidden_dropout=0.0, attention_dropout=0.0)
    whole, chunks = (loss_of(build(each), Mesh.single(), dropout_seed=3) for each in (config, chunked(config, 4, True)))
    assert_matches(chunks, whole)
    assert (whole - loss_of(build(config).eval(), Mesh.single())).abs() > 1e-3


@pytest.mark.parametrize("frozen", ["embedding", "encoder", "encoder.layers.0"])
def test_a_retained_graph_gives_the_same_gradients_again_whatever_is_frozen(frozen):
    whole, chunks = build(LLAMA), build(chunked(LLAMA, 4, True))
    for model in (whole, chunks):
        model.get_submodule(frozen).requires_grad_(False)
        loss = loss_of(model, Mesh.single())
        loss.backward(retain_graph=True)
        (2 * loss).backward()
    for ours, theirs in zip(chunks.parameters(), whole.parameters(), strict=True):
        assert (ours.grad is None) == (not ours.requires_grad)
        if ours.requires_grad:
            assert_matches(ours.grad, theirs.grad)


def test_the_heap_is_trimmed_only_after_much_attention(monkeypatch):
    releases, layer = [], build(chunked(GPT, 4), kind=ParallelTransformerLayer).cpu()
    monkeypatch.setattr(chunked_attention, "release_freed_memory", lambda: releases.append(None))
    monkeypatch.setattr(chunked_attention, "PAIRS_BETWEEN_RELEASES", 4 * 16)
    for length, expected in ((8, 0), (16, 2)):  # 3 pairs of chunks, and then 1 + 2 + 3 and 4
        layer(torch.zeros(length, 1, 32, device="cpu"))
        assert len(releases) == expected


def test_a_cache_alone_may_have_a_gradient():
    whole, chunks = build(LLAMA), build(chunked(LLAMA, 4, True))
    for model in (whole, chunks):
        flat(model(sample()[0], get_present=True)[1]).sin().mean().backward()
    assert_matches(chunks.embedding.word_embeddings.weight.grad, whole.embedding.word_embeddings.weight.grad)


def test_an_earlier_backward_pass_that_stopped_short_leaves_nothing_to_the_next():
    whole, chunks = build(LLAMA), build(chunked(LLAMA, 4))
    for model in (whole, chunks):
        logits, cache = model(sample()[0], get_present=True)
        torch.autograd.grad(logits.sum(), model.encoder.final_layernorm.weight, retain_graph=True)
        cache[-1][0].sin().sum().backward()
    assert_matches(chunks.embedding.word_embeddings.weight.grad, whole.embedding.word_embeddings.weight.grad)


def test_the_labels_may_be_overwritten_before_the_backward_pass():
    whole, chunks = build(LLAMA), build(chunked(LLAMA, 4))
    for model in (whole, chunks):
        ids, labels = (tensor.clone() for tensor in sample()[:2])
        losses, _ = model(ids, labels=labels)
        labels.zero_()
        losses.mean().backward()
    assert_matches(chunks.output_layer.weight.grad, whole.output_layer.weight.grad)


def test_a_backward_pass_that_could_not_repeat_the_forward_pass_is_refused():
    layer, hidden = build(chunked(GPT, 4), kind=ParallelTransformerLayer), torch.randn(8, 1, 32)
    output, _ = layer(hidden)
    with torch.no_grad():
        layer.input_layernorm.weight.mul_(2)
    with pytest.raises(UsageError, match="changed in place"):
        output.sum().backward()

    outsider = torch.zeros(32, requires_grad=True)
    layer.mlp.register_forward_hook(lambda *call: call[2] + outsider)
    with pytest.raises(UsageError, match=r"shape \[32\]"):
        layer(hidden)[0].sum().backward()


def test_a_past_from_inference_mode_continues_with_gradients():
    model, ids = build(chunked(LLAMA, 3)), sample()[0]
    with torch.inference_mode():
        _, past = model(ids[:, :5], get_present=True)
    assert_matches(model(ids[:, 5:], layer_past=past)[0], model(ids)[0][:, 5:])
