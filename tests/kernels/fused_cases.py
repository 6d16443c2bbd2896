"""The fused kernels against float64. Without a GPU, test_fused.py runs this file in Triton's interpreter."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.kernels import checks, elementwise, fused, loss, usage
from megatron.kernels.decoding import Prologue, decode_attention
from megatron.kernels.fused import norm
from megatron.model import ParallelTransformerLayer
from megatron.parallel import Mesh
from tests import reference
from tests.kernels.fused_checks import (
    check_loss,
    check_norm,
    check_overflow,
    check_own_words,
    check_report,
    check_rotary,
    check_swiglu,
    check_swiglu_far_from_zero,
    plain_norm,
    plain_rotary,
    plain_swiglu,
)
from tests.models import GPT, LLAMA, assert_gradients_match, assert_matches, build, expected_weights, sample
from tests.parallel.test_fpdt import chunked
from tests.parallel.test_layouts import in_layout
from tests.ranks import on_ranks
from tests.training import runs

slow = pytest.mark.slow
HALVES = [torch.float16, torch.bfloat16] if torch.cuda.is_available() else [torch.float16]


@pytest.fixture(autouse=True)
def best_device():
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield torch.empty(0).device


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.added_shapes = Counter(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.name()] += 1
        if operator in (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor):
            self.added_shapes.append(args[0].shape)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", checks.FUSED)
def test_the_cases_of_the_report_match_in_each_dtype(name, best_device):
    check_report(name, best_device, 1 + len(HALVES))


@pytest.mark.parametrize(
    ("shape", "has_bias"),
    [
        ((5, 2, 33), True),
        ((3, 3, 48), False),
        ((0, 2, 8), True),
        pytest.param((1, 1, 1), False, marks=slow),
        pytest.param((7, 1, 1030), False, marks=slow),
        pytest.param((3, 1, 4100), True, marks=slow),
        pytest.param((150, 2, 100), True, marks=slow),
    ],
    ids=str,
)
def test_a_norm_takes_any_strides_and_sizes(shape, has_bias, monkeypatch):
    monkeypatch.setattr(norm, "_BACKWARD_PROGRAMS", 2)  # so that a program takes several blocks of rows
    check_norm(fused, shape, has_bias)


@slow
def test_a_norms_weight_gradient_is_summed_over_many_programs():
    shares = torch.randn(300, 2, 40)
    for actual, right in zip(norm._sum(shares, torch.float32, torch.float32), shares.double().sum(0), strict=True):
        assert_matches(actual, right)


@pytest.mark.parametrize(
    ("length", "batch", "table_batch", "heads", "size", "half"),
    [
        (2, 2, 2, (3, 1), 13, 3),
        (0, 2, 1, (2, 1), 8, 4),
        pytest.param(3, 3, 1, (5, 5), 24, 12, marks=slow),
        pytest.param(2, 1, 1, (40, 20), 256, 128, marks=slow),
        pytest.param(1, 2, 2, (1, 0), 2, 1, marks=slow),
        pytest.param(2, 1, 1, (2, 1), 8, 0, marks=slow),
    ],
    ids=str,
)
def test_rotary_takes_any_strides_and_sizes(length, batch, table_batch, heads, size, half):
    check_rotary(fused.rotate, length, batch, table_batch, heads, size, half)


@pytest.mark.parametrize("shape", [(5, 2, 14), (0, 2, 8), (3, 2), (5, 1, 2060)], ids=str)
def test_swiglu_takes_any_strides_and_sizes(shape):
    check_swiglu(fused, shape)


def test_swiglu_stays_finite_far_from_zero():
    check_swiglu_far_from_zero(fused)


@pytest.mark.parametrize("dtype", HALVES)
def test_an_update_in_half_precision_joins_an_fp32_stream(dtype):
    hidden, weight, update = torch.randn(3, 2, 24), torch.randn(24), torch.randn(3, 2, 24).to(dtype)
    inputs = [tensor.requires_grad_() for tensor in (hidden, update, weight)]
    stream, normed = fused.add_and_normalize(*inputs, None, 0.01)
    assert torch.equal(stream, hidden + update)
    assert_matches(normed, plain_norm(stream.double(), weight.double()))
    grad_hidden, grad_update = torch.autograd.grad(normed.sin().sum(), inputs[:2])
    assert torch.equal(grad_update, grad_hidden.to(dtype))


@pytest.mark.parametrize("tokens", [0, 5])
def test_the_loss_takes_strided_inputs_and_several_chunks(tokens, monkeypatch):
    usage.take()
    check_loss(monkeypatch, tokens, words=37, scale=30)
    assert usage.take() == {("loss", "triton")}


@pytest.mark.parametrize("words", [range(10, 17), range(17, 17)], ids=["some words", "only padding"])
def test_a_rank_reads_and_writes_only_its_own_words(words):
    check_own_words(fused, words)


@pytest.mark.parametrize("overflow", [torch.inf, torch.nan])
def test_a_logit_that_is_not_finite_shows_in_the_loss(overflow):
    check_overflow(fused, overflow)


@slow
@pytest.mark.parametrize("dim", range(2))
def test_offsets_beyond_32_bits_are_reached(dim, tmp_path):
    if torch.cuda.is_available():
        storage = torch.empty(2**31 + 128, dtype=torch.float16)
    else:  # a sparse file takes neither memory nor disk
        storage = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2**31 + 128, dtype=torch.float16)
    strides = [4, 1]
    strides[dim] = 2**31 // 3 + 16
    far = storage.as_strided((4, 4), strides).normal_()
    near, weight, labels, table = far.contiguous(), torch.randn(4), torch.arange(4), torch.randn(4, 1, 1, 2)
    for function in (
        fused.swiglu,
        lambda rows: fused.normalize(rows, weight, weight, 0.01),
        lambda rows: fused.rotate(rows[:, None, None], rows[:, None, None], table, table)[1],
        lambda rows: fused.logsumexp_and_target(rows, labels, 0, 4)[1],
        lambda rows: fused.logits_to_gradient(rows, labels, weight, weight, 0, 4) or rows,
    ):
        torch.testing.assert_close(function(far), function(near))


@slow
def test_the_operators_declare_their_results_and_mutations_truthfully():
    rows, vector, heads, labels = torch.randn(3, 8), torch.randn(8), torch.randn(3, 1, 2, 8), torch.arange(3)
    operators = torch.ops.lockstep
    for operator, arguments in {
        operators.swiglu: (rows,),
        operators.swiglu_backward: (rows, rows[:, :4]),
        operators.rotary: (heads, heads[:, :, :1], heads[:, :, :1, :3], heads[:, :, 1:, :3], 1.0),
        operators.norm: (rows, rows.half(), vector, vector, 0.01),
        operators.norm_backward: (rows, vector, torch.rand(3, 2), rows, None, True),
        operators.norm_parameter_gradients: (torch.randn(3, 2, 8), torch.float16, torch.float32),
        operators.addmm_: (torch.randn(3, 3), rows.half(), rows.half().T, 1.0),
        operators.logsumexp_and_target: (rows, labels, 0, 7),
        operators.logits_to_gradient: (rows.clone(), labels, vector[:3], vector[:3], 0, 7),
    }.items():
        torch.library.opcheck(operator.default, arguments, test_utils=("test_schema", "test_faketensor"))


def test_float64_goes_to_torch():
    usage.take()
    rows = torch.randn(2, 1, 1, 8, dtype=torch.float64)
    elementwise.swiglu(rows)
    elementwise.normalize(rows, rows[0, 0, 0], None, 0.01)
    elementwise.rotate_both(rows, rows, rows[..., :4], rows[..., :4])
    assert usage.take() == {("swiglu", "torch"), ("norm", "torch"), ("rotary", "torch")}


def check_model(config, mesh):
    model, weights = build(config, mesh), expected_weights(config)
    ids, labels, segments, loss_mask = sample(batch=2, length=5)
    losses = reference.token_losses(reference.gpt(config, weights, ids, segments)[0], labels)
    expected = (losses * loss_mask).sum() / loss_mask.sum()
    expected.backward()
    usage.take()
    mean, _ = model(mesh.split(ids, 1), None, segments, labels=mesh.split(labels, 1), loss_mask=loss_mask)
    mean.backward()
    mesh.reduce_gradients(model)
    assert_matches(mean, expected)
    assert_gradients_match(model, weights)
    operations = ["loss", "norm", "rotary", "swiglu"] if config.swiglu else ["loss", "norm"]
    kernel = "triton" if config.fused_kernels else "torch"
    assert {pair for pair in usage.take() if pair[0] in checks.FUSED} == {(name, kernel) for name in operations}


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(replace(GPT, num_layers=1), id="gpt"),
        pytest.param(replace(LLAMA, num_layers=1), id="llama", marks=slow),
        pytest.param(replace(LLAMA, fused_kernels=False), id="switched off"),
        pytest.param(chunked(replace(LLAMA, num_layers=1), 3), id="fpdt"),
        pytest.param(chunked(GPT, 2, True, recompute_granularity="full"), id="fpdt, offloaded", marks=slow),
        pytest.param(replace(LLAMA, recompute_granularity="full"), id="recomputed", marks=slow),
        pytest.param(replace(LLAMA, recompute_granularity="selective"), id="selective", marks=slow),
    ],
)
def test_a_model_trains_through_the_kernels(config):
    check_model(config, Mesh.single())


@slow
@pytest.mark.parametrize(
    ("config", "tp", "sp", "sequence_parallel"),
    [(GPT, 2, 1, True), (LLAMA, 2, 1, False), (chunked(LLAMA, 4), 1, 2, False)],
    ids=["tp and its sequence parallelism", "tp", "ulysses and fpdt"],
)
def test_ranks_train_through_the_kernels(config, tp, sp, sequence_parallel):
    in_layout(check_model, config, tp, sp, sequence_parallel)


def pretrain_and_count(argv):
    """The losses, the gradient norms, and how many norms took the residual stream along."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        original = fused.add_and_normalize
        patch.setattr(fused, "add_and_normalize", lambda *arguments: calls.append(1) or original(*arguments))
        result = runs._pretrain(argv)
    return result.column("loss"), result.column("grad_norm"), len(calls)


@slow
def test_zero_3_keeps_the_addition_inside_the_norm(corpus):
    small = "--seq-length 4 --micro-batch-size 1 --global-batch-size 2 --eval-iters 0"
    flags = runs.MODELS["llama"], runs.SGD, runs.layout(zero=3), small
    with torch.device("cpu"):
        *ours, calls = on_ranks(2, pretrain_and_count, runs.words(corpus, *flags))[-1]
        *plain, plain_calls = on_ranks(2, pretrain_and_count, runs.words(corpus, *flags, "--no-fused-kernels"))[-1]
    assert (calls, plain_calls) == (3 * 2 * 2, 0)  # steps, layers, norms
    for actual, expected in zip(ours, plain, strict=True):
        assert_matches(actual, expected)


def test_a_layer_takes_one_launch_for_each_step_in_each_direction():
    layer, hidden = build(LLAMA, kind=ParallelTransformerLayer), torch.randn(2, 1, 32, requires_grad=True)
    with Launches() as forward:
        output, _ = layer(hidden)
    with Launches() as backward:
        output.backward(output.detach())
    assert [forward.counts[f"lockstep::{name}"] for name in ("norm", "rotary", "swiglu")] == [2, 1, 1]
    assert [backward.counts[f"lockstep::{name}"] for name in ("norm_backward", "rotary", "swiglu_backward")] == [
        2,
        1,
        1,
    ]
    assert [each.added_shapes.count(hidden.shape) for each in (forward, backward)] == [1, 0]  # the MLP's output


def test_a_hooked_norm_gets_the_sum_and_gives_one_tensor():
    def hooked(config):
        layer, seen = build(config, kind=ParallelTransformerLayer), []
        for module in (layer.input_layernorm, layer.post_attention_layernorm):
            module.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0]) or 2 * output)
        return torch.stack([layer(hidden)[0], *seen])

    hidden = torch.randn(2, 1, 32)
    assert_matches(hooked(GPT), hooked(replace(GPT, fused_kernels=False)))


@slow
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("config", [GPT, LLAMA], ids=["gpt", "llama"])
def test_autocast_errs_at_most_twice_as_much_as_with_torchs_operators(config, dtype, best_device):
    def gradients(fused_kernels, is_cast):
        model = build(replace(config, fused_kernels=fused_kernels))
        with torch.autocast(best_device.type, dtype, enabled=is_cast):
            mean, _ = model(ids, labels=labels, loss_mask=loss_mask)
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(mean, list(model.parameters()))])

    ids, labels, _, loss_mask = sample(batch=2, length=5)
    exact = gradients(False, False)
    assert (gradients(True, True) - exact).norm() <= 2 * (gradients(False, True) - exact).norm()


def test_the_decoding_step_uses_the_kernels():
    usage.take()
    rows, weight, bias = torch.randn(2, 12), torch.randn(12), torch.randn(12)
    assert_matches(Prologue("rmsnorm", weight, None, 0.01)(rows), plain_norm(rows, weight))
    assert_matches(Prologue("layernorm", weight, bias, 0.01)(rows), plain_norm(rows, weight, bias))
    assert_matches(Prologue("swiglu")(rows), *plain_swiglu(rows))
    (query, key, value), (keys, values), (cos, sin) = (
        torch.randn(3, 2, 1, 8),
        torch.randn(2, 3, 2, 1, 8),
        rows[:, None, :4],
    )
    output = decode_attention(query, key, value, keys, values, 2, rotation=(cos, sin), backend="torch")
    query, key = (plain_rotary(heads[None], cos[None, None], sin[None, None]) for heads in (query, key))
    assert_matches(keys[2:], key)
    assert_matches(output[None], reference.attention(query, keys, values, reference.visibility(1, 3)))
    assert usage.take() == {
        ("norm", "triton"),
        ("swiglu", "triton"),
        ("rotary", "triton"),
        ("decode attention", "torch"),
    }


@pytest.mark.parametrize("scale", [1, 30])
def test_the_loss_of_chosen_rows_is_exactly_that_of_those_rows_alone(scale, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", {})
    monkeypatch.setattr(loss, "_MIN_CHUNK_TOKENS", 3)
    labels, words = torch.tensor([0, loss.IGNORED, 36, 1, loss.IGNORED, 20]), loss.Vocabulary(range(37))
    hidden, weight = (scale * torch.randn(6, 8)).requires_grad_(), torch.randn(40, 8, requires_grad=True)
    factors, rows = torch.rand(6) * (labels != loss.IGNORED), loss.target_rows(labels, labels.device)
    chosen = loss.weighted_loss(hidden, weight, labels, factors, words, rows=rows)
    alone = loss.weighted_loss(hidden[rows], weight, labels[rows], factors[rows], words)
    assert_matches(chosen, alone)
    for actual, expected in zip(
        *(torch.autograd.grad(each, (hidden, weight)) for each in (chosen, alone)), strict=True
    ):
        assert torch.equal(actual, expected)
