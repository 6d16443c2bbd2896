import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from megatron.kernels import amx, native
from megatron.kernels import linear as products
from megatron.kernels.loss import Vocabulary, weighted_loss
from tests.models import assert_matches

HAS_ONEDNN = torch.backends.mkldnn.is_available()


@pytest.fixture(autouse=True)
def onednn_on_any_processor(monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", HAS_ONEDNN)


@pytest.fixture(params=["onednn", "amx"])
def library(request, monkeypatch):
    if not {"onednn": HAS_ONEDNN, "amx": amx.takes(torch.ones(1))}[request.param]:
        pytest.skip(f"{request.param} is not available")
    monkeypatch.setattr(products, "PREFERS_ONEDNN", request.param == "onednn")
    return request.param


def assert_same_both_ways(library, ours, reference, *tensors):
    assert products.choose_library(*tensors[:2]) == library
    exact = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in tensors]
    actual, expected = ours(*tensors), reference(*exact)
    assert_matches(actual, expected)
    grad = torch.randn(actual.shape)
    actual.backward(grad)
    expected.backward(grad.double())
    for tensor, other in zip(tensors, exact, strict=True):
        if tensor.requires_grad:
            assert_matches(tensor.grad, other.grad)


LAYOUTS = {
    "dense": torch.randn,
    "reversed": lambda *shape: torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]),
    "every other": lambda *shape: torch.randn(*shape, 2)[..., 1],
    "broadcast": lambda *shape: torch.randn(shape[-1]).expand(shape),
}


@pytest.mark.parametrize("random", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("inputs", "outputs"), [(67, 130), (130, 67)])
def test_a_library_gives_float64s_product_and_gradients_for_any_strides(library, random, inputs, outputs):
    tensors = random(23, 3, inputs), random(outputs, inputs), random(outputs)
    assert_same_both_ways(library, products.linear, F.linear, *(tensor.requires_grad_() for tensor in tensors))


@pytest.mark.parametrize("trained", [0, 1])
def test_either_operand_may_be_frozen(library, trained):
    tensors = torch.randn(70, 65), torch.randn(66, 65)
    tensors[trained].requires_grad_()
    assert_same_both_ways(library, products.linear, F.linear, *tensors)


def test_a_compiled_graph_calls_the_same_product(library):
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((23, 3, 67), (130, 67), (130,))]
    compiled = torch.compile(products.linear, fullgraph=True, backend="aot_eager")
    assert_same_both_ways(library, compiled, F.linear, *tensors)
    assert torch.equal(compiled(*tensors), products.linear(*tensors))


def test_the_loss_has_float64s_gradients(library):
    labels, factors = torch.randint(130, (70,)), torch.rand(70)
    assert_same_both_ways(
        library,
        lambda hidden, weight: weighted_loss(hidden, weight, labels, factors, Vocabulary(range(130))),
        lambda hidden, weight: F.cross_entropy(hidden @ weight.T, labels, reduction="none") @ factors.double(),
        torch.randn(70, 65, requires_grad=True),
        torch.randn(130, 65, requires_grad=True),
    )


@pytest.mark.usefixtures("library")
def test_autocast_still_chooses_the_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert products.linear(torch.randn(70, 65), torch.randn(66, 65)).dtype == torch.bfloat16


@pytest.mark.parametrize("random", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_widened_product_is_rounded_only_once(random, dtype, monkeypatch):
    monkeypatch.setattr(products, "EMULATED_DTYPES", {dtype})
    monkeypatch.setattr(products, "_WIDENED_AT_ONCE", 1)
    monkeypatch.setattr(native, "ops", None)
    tensors = [random(*shape).to(dtype) for shape in ((23, 3, 67), (150, 67), (150,))]
    with mock.patch.object(products, "_widened_product", wraps=products._widened_product) as widened:
        actual = products.linear(*tensors)
        assert products.linear(tensors[0], tensors[1].clone().requires_grad_()).requires_grad
    assert (widened.call_count, actual.dtype) == (1, dtype)
    exact = F.linear(*(tensor.double() for tensor in tensors))
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


@pytest.mark.skipif(not native.ops, reason="the ops were not built")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(5, 67, 150), (301, 64, 65), (7, 1601, 64)])
def test_our_own_product_matches_float64(rows, inputs, outputs, dtype, monkeypatch):
    monkeypatch.setattr(products, "EMULATED_DTYPES", {dtype})
    weight, bias = (torch.randn(outputs, inputs + 3) / inputs**0.5).to(dtype)[:, 3:], torch.randn(outputs).to(dtype)
    for index, random in itertools.product(range(len(native.ops.instruction_sets())), LAYOUTS.values()):
        monkeypatch.setattr(native, "instruction_set", index)
        tensors = [random(rows, 2, inputs).to(dtype), weight, bias][: 3 - index % 2]
        with mock.patch.object(products, "_own_product", wraps=products._own_product) as own:
            actual = products.linear(*tensors)
        assert own.called
        exact = F.linear(*(tensor.double() for tensor in tensors))
        torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)


@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(8, 1, 64), (101, 517, 65), (67, 257, 839), (301, 70, 127)])
def test_a_ragged_product_is_our_own_and_writes_only_its_output(rows, inputs, outputs, transposed, monkeypatch):
    if not (HAS_ONEDNN and native.ops and "avx512" in native.ops.instruction_sets()):
        pytest.skip("it needs AVX-512")
    monkeypatch.setattr(native, "instruction_set", native.ops.instruction_sets().index("avx512"))
    left, right = (
        torch.randn(inputs, length + 3)[:, :length].T if turned else torch.randn(length, inputs + 3)[:, :inputs]
        for length, turned in zip((rows, outputs), transposed, strict=True)
    )
    for threads, bias in ((1, None), (3, torch.randn(outputs))):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        room = torch.full((rows + 1, outputs + 1), torch.nan)
        with mock.patch.object(amx, "product_into", wraps=amx.product_into) as own:
            products.ragged_linear_into(room[:-1, :-1], left, right, bias)
        own.assert_called_once()
        assert_matches(room[:-1, :-1], F.linear(left.double(), right.double(), None if bias is None else bias.double()))
        assert room.isnan().sum() == rows + outputs + 1
