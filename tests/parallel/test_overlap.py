"""When Ulysses' and TP's messages leave and are waited for. tests/parallel/test_layouts.py checks whole models."""

from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.kernels import linear as products
from megatron.model import ParallelAttention
from megatron.model.mlp import ParallelMLP
from megatron.parallel import Mesh, launch
from megatron.parallel.slices import load_logical, parameter_layouts
from tests.model.test_compile import assert_same_steps, counted_graphs
from tests.models import GPT, LLAMA, assert_matches, build, reader, with_heads
from tests.ranks import on_ranks


class Timeline(TorchDispatchMode):
    """The starts, the waits and the attention kernels in order, and the number of elements sent."""

    def __init__(self):
        super().__init__()
        self.events, self.sent, self._messages = [], 0, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if "all_to_all" in operator.name():
            self.events.append(f"start {len(self._messages)}")
            self._messages.append(result)
            self.sent += args[0].numel()
        elif "wait_tensor" in operator.name():
            self.events.append(f"wait {[message.data_ptr() for message in self._messages].index(args[0].data_ptr())}")
        elif "attention" in operator.name() and self.events[-1] != "attend":
            self.events.append("attend")
        return result


def timelines(heads):
    mesh, device = Mesh(sp=2), launch.local_device()
    config = with_heads(*heads, attention_backend="torch")  # a dispatch mode sees only torch's operators
    module = build(config, mesh, ParallelAttention).to(device)
    hidden = torch.randn(5, 2, 32, device=device)
    with Timeline() as forward:
        output, _ = module(hidden)
    with Timeline() as backward:
        output.sum().backward()
    return forward.events, backward.events, forward.sent


@pytest.mark.parametrize("heads", [(4, 4), (9, 3), (8, 1)], ids=str)
def test_half_of_the_heads_travel_while_the_others_attend_in_both_directions(heads):
    start, end = ["start 0", "start 1", "wait 0", "attend", "start 2"], ["wait 1", "attend", "start 3"]
    for forward, backward, _ in on_ranks(2, timelines, heads):
        assert forward == [*start, *end, "wait 2", "wait 3"]
        assert backward == forward


def test_a_key_value_head_that_both_halves_read_is_sent_once():
    # Each of 2 ranks gets 4 queries, a key and a value for 5 x 2 tokens, and returns 4 heads for 10 x 2.
    assert [sent for *_, sent in on_ranks(2, timelines, (8, 1))] == [(2 * 6 * 10 + 4 * 20) * 8] * 2


class Products(TorchDispatchMode):
    """TP's collectives and their waits, the matrix products between them, and any copy."""

    EVENTS = (
        ("all_gather", "gather"),
        ("all_to_all", "gather"),  # as which ranks that share a GPU gather
        ("all_reduce", "reduce"),
        ("reduce_scatter", "reduce"),
        ("wait_tensor", "wait"),
        ("c10d::", "a collective in line"),
        ("aten::mm", "product"),
        ("aten::addmm", "product"),
        ("aten::bmm", "product"),
        ("aten::cat", "copy"),
        ("aten::clone", "copy"),
        ("aten::copy_", "copy"),
    )

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.events += [event for part, event in self.EVENTS if part in operator.name()][:1]
        return operator(*args, **(kwargs or {}))


def mlp_timelines(tokens, sequence_parallel, granularity=None):
    mesh, device = Mesh(tp=2), launch.local_device()
    mlp = ParallelMLP(replace(LLAMA, swiglu=False, recompute_granularity=granularity), mesh, "mlp").to(device)
    hidden = torch.randn(tokens, 2, 32, device=device, requires_grad=True)
    grad = torch.randn_like(hidden)
    with Products() as forward:
        output = mlp(hidden, [tokens] * 2 if sequence_parallel else None)
    with Products() as backward:
        torch.autograd.grad(output, [hidden, *mlp.parameters()], grad)
    if mesh.tp_group.uses_gloo and device.type == "cuda":  # that gather copies its part, once for each rank
        return [[event for event in each.events if event != "copy"] for each in (forward, backward)]
    return forward.events, backward.events


HALVES = ["product", "reduce", "product", "reduce", "wait"]
GATHERED = ["gather", "product", "wait", "product"]  # our own tokens, and then the other rank's


@pytest.mark.parametrize("granularity", [None, "selective"])
def test_tp_reduces_under_products_and_neither_copies_nor_recomputes_one(granularity):
    for forward, backward in on_ranks(2, mlp_timelines, 6, False, granularity):
        assert forward == ["product", *HALVES]
        assert backward == ["product", "product", "product", "reduce", "product", "wait"]


@pytest.mark.parametrize("granularity", [None, "selective"])
def test_sequence_parallelism_gathers_under_products_too(granularity):
    for forward, backward in on_ranks(2, mlp_timelines, 6, True, granularity):
        assert forward == [*GATHERED, *HALVES]
        assert backward == [*GATHERED, "product", "gather", "product", "reduce", "wait", "product", "wait"]


def test_a_decoding_step_is_not_cut_in_halves():
    for forward, _ in on_ranks(2, mlp_timelines, 1, False):
        assert forward == ["product", "product", "reduce", "wait"]


def mlp_results(mesh, lengths, trained=(True, True, True), width=32, autocast=False):
    """Pairs of our result and a plain MLP's in float64, and under `autocast` plain torch's as a third."""
    torch.manual_seed(0)
    device, inner, tokens = launch.local_device(), 4 * width + 3, sum(lengths) if lengths else 7
    mlp = ParallelMLP(replace(GPT, hidden_size=width, ffn_hidden_size=inner), mesh, "mlp").to(device)
    shapes = {"up.weight": (inner, width), "up.bias": (inner,), "down.weight": (width, inner), "down.bias": (width,)}
    weights = {f"mlp.{name}": torch.randn(shape, device=device) / 4 for name, shape in shapes.items()}
    load_logical(mlp, reader(weights))
    hidden, grad = torch.randn(2, width, 3, tokens, device=device).permute(0, 3, 2, 1)

    def own(whole):
        return mesh.tp_group.own_part(whole, lengths) if lengths else whole

    def plain(dtype):
        leaves = {name: weight.to(dtype, copy=True).requires_grad_() for name, weight in weights.items()}
        inputs, parameters = hidden.to(dtype, copy=True).requires_grad_(), list(leaves.values())
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            output = F.linear(F.gelu(F.linear(inputs, *parameters[:2]), approximate="tanh"), *parameters[2:])
        output.backward(grad.to(output.dtype))
        grads = reader({name: leaf.grad for name, leaf in leaves.items()})
        return [own(output), own(inputs.grad), *(layout.assemble(grads, dtype) for _, layout in parameter_layouts(mlp))]

    inputs = own(hidden).detach().requires_grad_(trained[0])
    mlp.dense_h_to_4h.weight.requires_grad_(trained[1])
    mlp.dense_4h_to_h.weight.requires_grad_(trained[2])
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        output = mlp(inputs, lengths)
    output.backward(own(grad).to(output.dtype))
    leaves = [inputs, *(parameter for parameter, _ in parameter_layouts(mlp))]
    assert all((leaf.grad is not None) == leaf.requires_grad for leaf in leaves)
    references = [plain(torch.float64), plain(torch.float32)] if autocast else [plain(torch.float64)]
    results = zip([output, *(leaf.grad for leaf in leaves)], *references, strict=True)
    return [row for row in results if row[0] is not None]


def check_lengths():
    mesh = Mesh(tp=4)
    for lengths in (None, [3, 3, 3, 3], [4, 3, 3, 2], [0, 5, 0, 2], [1, 1, 0, 0], [0, 0, 0, 0]):
        for ours, expected in mlp_results(mesh, lengths):
            assert_matches(ours, expected, name=str(lengths))


def test_the_pieces_make_up_float64s_result_for_even_uneven_and_empty_parts():
    on_ranks(4, check_lengths)


def check_frozen(lengths):
    for trained in product((True, False), repeat=3):
        for ours, expected in mlp_results(Mesh(tp=2), lengths, trained):
            assert_matches(ours, expected, name=str(trained))


@pytest.mark.parametrize("lengths", [None, [4, 3]], ids=str)
def test_the_input_and_either_weight_may_be_frozen(lengths):
    on_ranks(2, check_frozen, lengths)


def check_autocast(lengths):
    for ours, expected, plain in mlp_results(Mesh(tp=2), lengths, autocast=True):
        ours, expected, plain = (tensor.double().cpu() for tensor in (ours, expected, plain))
        assert (ours - expected).abs().max() <= 2 * (plain - expected).abs().max()


@pytest.mark.parametrize("lengths", [None, [4, 3]], ids=str)
def test_under_autocast_the_error_is_at_most_twice_plain_torchs(lengths):
    on_ranks(2, check_autocast, lengths)


def check_onednn():
    with (
        mock.patch.object(products, "PREFERS_ONEDNN", True),
        mock.patch.object(products, "_product", wraps=products._product) as onednn,
    ):
        for ours, expected in mlp_results(Mesh(tp=2), [45, 44], width=64):
            assert_matches(ours, expected)
    return onednn.call_count


@pytest.mark.skipif(torch.cuda.is_available() or not torch.backends.mkldnn.is_available(), reason="it needs oneDNN")
def test_every_piece_may_go_to_onednn():
    assert on_ranks(2, check_onednn) == [9, 9]


def check_compiled(sequence_parallel, granularity):
    config = replace(GPT, num_layers=1, sequence_parallel=sequence_parallel, recompute_granularity=granularity)
    with counted_graphs() as graphs:
        assert_same_steps(config, Mesh(tp=2), lengths=(13, 11, 15))
    return len(graphs)


@pytest.mark.slow
@pytest.mark.parametrize(("sequence_parallel", "granularity"), [(False, None), (True, None), (True, "selective")])
def test_the_compiled_pieces_serve_other_lengths_from_the_second_graph_on(sequence_parallel, granularity):
    assert on_ranks(2, check_compiled, sequence_parallel, granularity) == [2, 2]
