"""The model on real ranks against the float64 reference, which knows nothing of ranks."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from megatron.config.arguments import parse_run
from megatron.errors import UsageError
from megatron.model import GPTModel, ParallelTransformer
from megatron.parallel import Mesh, launch
from megatron.parallel.slices import parameter_layouts
from tests import reference
from tests.features import expert_model_array, model_array
from tests.model.test_cache import flat
from tests.models import GPT, LLAMA, assert_gradients_match, assert_matches, build, expected_weights, sample, with_heads
from tests.ranks import on_ranks
from tests.training.runs import words

RECOMPUTATION = "recomputation", "recomputed layers", "layer inputs on the host"


def in_layout(check, config, tp, sp, sequence_parallel=False, **options):
    return on_ranks(tp * sp, _on_device, check, replace(config, sequence_parallel=sequence_parallel), tp, sp, options)


def rows(*left_out):
    return model_array(*left_out) + expert_model_array(*left_out)


def _on_device(check, config, tp, sp, options, pp=1, cp=1, ep=1):
    with torch.device(launch.local_device()):
        return check(config, Mesh(tp=tp, sp=sp, pp=pp, cp=cp, ep=ep), **options)


def in_combination(check, row):
    """On the model and the mesh that a row of a covering array describes."""
    run = parse_run(words("unread", row.flags()), world_size=row.ranks)
    config = replace(run.model, vocab_size=GPT.vocab_size, max_position_embeddings=GPT.max_position_embeddings)
    tp, sp, pp = (row.choice(feature).ranks for feature in ("tensor parallel", "Ulysses", "pipeline"))
    cp, ep = row.choice("context parallel").ranks, run.parallel.moe_expert_parallel_size
    return on_ranks(row.ranks, _on_device, check, config, tp, sp, {}, pp, cp, ep)


def check_training(config, mesh, length=13):
    model, weights = build(config, mesh), expected_weights(config)
    if config.lora_rank:
        # With adapters this large, the reference itself is 1.1e-5 off in fp32. The training runs check them in fp32.
        model.double()
    ids, labels, segments, loss_mask = sample(length=length)
    routers = []
    logits, _ = reference.gpt(config, weights, ids, segments, routers=routers)
    balance = [reference.balance_loss(each[segments != 0], config.topk) for each in routers]
    losses = reference.token_losses(logits, labels)
    mean = (losses * loss_mask).sum() / loss_mask.sum()
    (logits.sin().mean() + losses.square().mean() + mean + sum(balance)).backward()

    # The losses are the ranks' parts end to end.
    places = mesh.split(torch.arange(length))
    order = mesh.sequence_group.all_gather(places, mesh.sequence_group.gather_ints(len(places))).argsort()
    ids, labels = mesh.split(ids, 1), mesh.split(labels, 1)
    our_mean, our_balance = model(ids, None, segments, labels=labels, loss_mask=loss_mask)
    ours = [
        mesh.join(model(ids, None, segments)[0], 1),
        model(ids, None, segments, labels=labels)[0][:, order],
        our_mean,
        *our_balance,
    ]
    for actual, expected in zip(ours, (logits, losses, mean, *balance), strict=True):
        assert_matches(actual, expected)
    (ours[0].sin().mean() + ours[1].square().mean() + our_mean + sum(our_balance)).backward()
    mesh.reduce_gradients(model)
    assert_gradients_match(model, weights)


@pytest.mark.parametrize("row", rows(*RECOMPUTATION), ids=str)
def test_logits_losses_and_gradients_do_not_depend_on_the_layout(row):
    in_combination(check_training, row)


@pytest.mark.parametrize(
    ("heads", "tp", "sp"),
    [((8, 1), 1, 2), ((7, 7), 1, 4), ((6, 3), 1, 2), ((6, 6), 4, 1), ((8, 1), 4, 1), ((4, 1), 2, 2), ((5, 5), 2, 2)],
    ids=str,
)
def test_heads_need_not_divide(heads, tp, sp):
    in_layout(check_training, with_heads(*heads), tp, sp)


def test_a_ulysses_rank_may_be_left_without_heads():
    # TP deals the 3 K/V groups out as 2 and 1, and the second rank's 2 queries do not reach 3 Ulysses ranks.
    on_ranks(6, _on_device, check_training, with_heads(6, 3), 2, 3, {})


@pytest.mark.parametrize(("tp", "sp", "length"), [(1, 2, 7), (1, 4, 10), (1, 4, 3), (2, 2, 3)])
def test_the_length_need_not_divide_or_even_reach_every_rank(tp, sp, length):
    in_layout(check_training, LLAMA, tp, sp, sequence_parallel=True, length=length)


@pytest.mark.parametrize("granularity", ["full", "selective"])
def test_recomputation_works_on_ranks_that_share_a_head(granularity):
    in_layout(check_training, with_heads(4, 1, recompute_granularity=granularity), 2, 2, sequence_parallel=True)


def check_stack(config, mesh):
    stack, weights = build(config, mesh, ParallelTransformer), expected_weights(config)
    torch.manual_seed(0)
    hidden = torch.randn(32, 2, 11).permute(2, 1, 0).requires_grad_()
    bias, positions = torch.randn(2, config.num_attention_heads, 11, 11), torch.randint(30, (2, 11))
    exact = hidden.detach().double().requires_grad_()
    expected, _ = reference.transformer(config, weights, exact, bias > -0.5, positions, bias.double())
    cut = {"sequence_parallel": config.sequence_parallel}
    mask = bias.masked_fill(bias <= -0.5, -torch.inf)
    output = mesh.join(stack(mesh.split(hidden, **cut), mask, position_ids=mesh.split(positions, 1))[0], **cut)
    assert_matches(output, expected)
    for result in (output, expected):
        result.sin().mean().backward()
    mesh.reduce_gradients(stack)
    assert_gradients_match(stack, weights)
    assert_matches(mesh.sequence_group.all_reduce(hidden.grad), exact.grad)


@pytest.mark.parametrize("row", rows("pipeline"), ids=str)
def test_the_stack_takes_strided_parts_and_a_mask_for_each_head(row):
    in_combination(check_stack, row)


def check_ignored_labels(config, mesh, ignored):
    model = build(config, mesh)
    ids, labels = sample(length=16)[:2]
    labels[:, :ignored] = -100
    logits, _ = reference.gpt(config, expected_weights(config), ids)
    loss, _ = model(mesh.split(ids, 1), labels=mesh.split(labels, 1), loss_mask=labels != -100)
    assert_matches(loss, torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels))


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("ignored", [10, 0])
def test_every_rank_reports_the_mean_over_all_targets_even_if_it_has_none(tp, ignored):
    in_layout(check_ignored_labels, GPT, tp, 2, ignored=ignored)


def check_packed_documents(config, mesh):
    model, solo, ids, cuts = build(config, mesh), build(config), sample(length=16)[0][:2], (5, 9)
    segments = torch.tensor([[1] * cut + [2] * (16 - cut) for cut in cuts])
    positions = torch.tensor([[*range(cut), *range(16 - cut)] for cut in cuts])
    logits = mesh.join(model(mesh.split(ids, 1), mesh.split(positions, 1), segments)[0], 1)
    for row, cut in enumerate(cuts):
        for span in (slice(0, cut), slice(cut, 16)):
            assert_matches(logits[row, span], solo(ids[row, None, span])[0][0])


@pytest.mark.parametrize("config", [GPT, LLAMA], ids=["gpt", "llama"])
def test_packed_documents_match_their_solo_runs_under_ulysses(config):
    in_layout(check_packed_documents, config, 1, 2)


@torch.no_grad()
def check_cache(config, mesh):
    model, (ids, _, segments, _) = build(config, mesh), sample()
    expected, cache = reference.gpt(config, expected_weights(config), ids, segments)
    past = None
    for start, stop in pairwise([0, 5, 6, 9, 10, 13]):
        new = mesh.split(ids[:, start:stop], 1)
        final = torch.full_like(new, ids.size(1)) if config.rope_scaling == "longrope" else None
        logits, past = model(new, None, segments[:, :stop], layer_past=past, get_present=True, rotary_lengths=final)
        assert_matches(mesh.join(logits, 1), expected[:, start:stop])
        assert_matches(flat(mesh.join_cache(past)), flat(cache)[:, :, :stop])
    assert_matches(flat(mesh.join_cache([list(layer) for layer in past], config)), flat(cache))
    return past[0][0].size(2)


@pytest.mark.parametrize("row", rows("pipeline", *RECOMPUTATION), ids=str)
def test_decoding_through_the_cache_gives_the_reference_logits_keys_and_values(row):
    in_combination(check_cache, row)


def test_tp_deals_out_whole_groups_and_each_rank_caches_only_its_own():
    assert in_layout(check_cache, LLAMA, 2, 1) == [2, 1]
    assert in_layout(check_cache, LLAMA, 4, 1) == [1, 1, 1, 1]


def check_initial_weights(config, mesh):
    torch.manual_seed(3)
    alone = GPTModel(config, mesh=Mesh.single())
    whole = {part.name: view for p, layout in parameter_layouts(alone) for part, view in layout.views(p)}
    # The first rank's seed counts.
    torch.manual_seed(3 + mesh.world.rank)
    for parameter, layout in parameter_layouts(GPTModel(config, mesh=mesh)):
        for part, view in layout.views(parameter):
            assert torch.equal(view, whole[part.name].narrow(part.dim, part.span.start, len(part.span))), part.name


@pytest.mark.parametrize(("tp", "sp"), [(4, 1), (2, 2)])
def test_one_seed_gives_the_same_initial_weights(tp, sp):
    in_layout(check_initial_weights, replace(LLAMA, vocab_size=1001, ffn_hidden_size=601), tp, sp)


def check_tiny_vocabulary(config, mesh):
    ids = torch.tensor([[0, 2, 1, 1], [2, 2, 0, 1]])
    model, weights = build(config, mesh), expected_weights(config)
    loss, _ = model(ids, labels=ids, loss_mask=torch.ones(2, 4))
    expected = reference.token_losses(reference.gpt(config, weights, ids)[0], ids).mean()
    assert_matches(loss, expected)
    (loss + expected).backward()
    assert_gradients_match(model, weights)


def test_a_rank_may_hold_only_vocabulary_padding():
    in_layout(check_tiny_vocabulary, replace(GPT, vocab_size=3), 4, 1)


def check_refusal(config, mesh):
    with pytest.raises(UsageError, match="more ranks than --num-attention-heads 3"):
        GPTModel(config, mesh=mesh)
    with pytest.raises(UsageError, match="multiple of 3 ranks, but 4 are running"):
        Mesh(tp=3)


def test_impossible_layouts_are_refused_on_every_rank():
    in_layout(check_refusal, with_heads(3, 3), 2, 2)
    with pytest.raises(UsageError, match="but 1 are running"):
        Mesh(tp=2)
    with pytest.raises(UsageError, match="pp=2 needs a multiple of 2 ranks"):
        Mesh(pp=2)
