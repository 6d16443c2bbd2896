"""The ops of a decoding step against float64, in every version that this machine can run."""

import importlib.util
import itertools
import random
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from megatron.errors import UsageError
from megatron.kernels import native
from megatron.kernels.decoding import (
    Prologue,
    attention,
    availability,
    bind_attention,
    bind_linear,
    decode_attention,
    linear,
)
from tests.models import assert_matches

ROOT = Path(__file__).parents[2]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ON_CPU = ["torch", *(native.ops.instruction_sets() if native.ops else [])]
ON_CUDA = ["torch on cuda", "cuda"] if torch.cuda.is_available() else []
needs_ops = pytest.mark.skipif(not native.ops, reason="ops/ is not built")


@pytest.fixture(scope="module")
def emulated_ops(tmp_path_factory):
    """The module with the CUDA source compiled for the host."""
    pybind11 = pytest.importorskip("pybind11")
    if not shutil.which("g++"):
        pytest.skip("no g++")
    target = tmp_path_factory.mktemp("emulated") / "_ops.so"
    includes = [Path(__file__).parent / "cuda_on_cpu", pybind11.get_include(), sysconfig.get_path("include")]
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-w", "-DLOCKSTEP_CUDA", "-o", target]
    sources = ["ops/module.cpp", *ROOT.glob("ops/cpu/*.cpp"), "-xc++", "ops/cuda/attention.cu"]
    subprocess.run([*command, *(f"-I{path}" for path in includes), *sources], cwd=ROOT, check=True)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("emulated._ops", target))


@pytest.fixture
def version(request, monkeypatch):
    """Gives the `backend` to ask for, with everything set so that this version runs."""
    name = request.param
    if name == "torch":
        monkeypatch.setattr(native, "ops", None)
    elif name == "emulated cuda":
        ops = request.getfixturevalue("emulated_ops")
        ops.__spec__.loader.exec_module(ops)
        call = attention._Problem.call
        monkeypatch.setattr(native, "ops", ops)
        monkeypatch.setattr(attention._Problem, "call", lambda self: call(self, splits=3))
        monkeypatch.setattr(native.Call, "on_cpu", lambda self: self._problem.run_on_cuda(0))
    elif name in ON_CPU:
        monkeypatch.setattr(native, "instruction_set", ON_CPU.index(name) - 1)
    elif name == "cuda" and (reason := availability(torch.device("cuda"))["cuda"]):
        pytest.skip(reason)
    torch.set_num_threads(3)
    with torch.device("cuda" if name in ON_CUDA else "cpu"):
        yield "cuda" if name == "cuda" else "auto"
    torch.set_num_threads(1)


def turned(heads, cos, sin):
    half = cos.size(1)
    first, second, rest = heads.split([half, half, heads.size(2) - 2 * half], dim=2)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)


def plain_attention(query, keys, values, seen, scale):
    keys, values = (cache.repeat_interleave(query.size(1) // cache.size(2), 2) for cache in (keys, values))
    scores = (torch.einsum("bhd,tbhd->bht", query, keys) * scale).masked_fill(~seen[:, None], -torch.inf)
    return torch.einsum("bht,tbhd->bhd", scores.softmax(2).nan_to_num(), values)


def assert_close(actual, expected, in_plain_torch):
    if actual.dtype == torch.float32:
        assert_matches(actual, expected)
    else:
        assert (actual - expected).abs().max() <= 2 * (in_plain_torch - expected).abs().max()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("version", [*ON_CPU, *ON_CUDA, "emulated cuda"], indirect=True)
def test_one_call_rotates_appends_and_attends(version, dtype, request):
    is_emulated = "emulated" in request.node.name
    rng = random.Random(0)
    sizes = [8, 72, 256] if is_emulated else [2, 8, 22, 64, 72, 128, 256]
    for size, (heads, groups) in itertools.product(sizes, [(10, 2), (3, 3)]):
        length = rng.choice([0, 1, 19] if is_emulated else [0, 1, 15, 16, 130, 301])
        batch, half, window = rng.choice([1, 3]), rng.choice([0, size // 2, size // 4]), rng.choice([None, None, 7, 99])
        query, key, value = (
            (2 * torch.randn(batch, heads + 2 * groups, size)).to(dtype).split([heads, *[groups] * 2], 1)
        )
        keys, values = torch.randn(2, length + 3, batch, groups, size).to(dtype)
        before = torch.stack([keys, values])
        angles, visible = 9 * torch.rand(rng.choice([1, batch]), half), torch.rand(batch, length + 3) > 0.3
        visible[1:2] = False
        visible = rng.choice([None, visible, visible])
        rotation = angles.cos(), angles.sin()
        options = {"rotation": rotation if half else None, "visible": visible, "window": window, "scale": 0.2}
        output = decode_attention(query, key, value, keys, values, length, **options, backend=version)

        exact = turned(key.double(), *rotation)
        assert_close(keys[length], exact, turned(key, *(table.to(dtype) for table in rotation)))
        before[0, length], before[1, length] = keys[length], value
        assert torch.equal(torch.stack([keys, values]), before)
        age = length - torch.arange(length + 3)
        seen = ((age >= 0) & (age < (window or 999)))[None] & (True if visible is None else visible)
        rounded = turned(query.double(), *rotation).to(dtype)
        expected = plain_attention(rounded.double(), keys.double(), values.double(), seen, 0.2)
        assert_close(output, expected, plain_attention(rounded, keys, values, seen, 0.2))
        assert not output[~seen.any(1).expand(batch)].any()


@pytest.mark.parametrize("version", [*ON_CPU[1:], *ON_CUDA[1:], "emulated cuda"], indirect=True)
def test_the_ops_never_read_a_hidden_key(version):
    query, key, value = torch.randn(3, 2, 1, 8)
    cache, visible = torch.randn(2, 40, 2, 1, 8), torch.arange(80).view(2, 40) % 3 > 0
    expected = decode_attention(query, key, value, *cache, 37, visible=visible, window=30, backend=version)
    cache[:, ~visible.T] = cache[:, :8] = cache[:, 38:] = torch.nan
    output = decode_attention(query, key, value, *cache, 37, visible=visible, window=30, backend=version)
    assert torch.equal(output, expected)


@pytest.mark.parametrize("version", [*ON_CPU, *ON_CUDA], indirect=True)
def test_no_result_depends_on_strides(version):
    tensors = [*torch.randn(3, 2, 2, 16), *torch.randn(2, 9, 2, 2, 16)]
    expected = decode_attention(*(tensor.clone() for tensor in tensors), 8, backend=version)
    for index, dim in itertools.product(range(5), (0, -1)):
        moved = [tensor.clone() for tensor in tensors]
        moved[index] = moved[index].transpose(dim, 1).contiguous().transpose(dim, 1)
        assert_matches(decode_attention(*moved, 8, backend=version), expected)


PROLOGUES = {
    "none": lambda x, *_: x,
    "gelu": lambda x, *_: F.gelu(x),
    "gelu_tanh": lambda x, *_: F.gelu(x, approximate="tanh"),
    "swiglu": lambda x, *_: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
    "layernorm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, 0.1),
    "rmsnorm": lambda x, weight, _: F.rms_norm(x, weight.shape, weight, 0.1),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("version", [*ON_CPU, *ON_CUDA[:1]], indirect=True)
def test_a_product_with_each_prologue_matches_float64(version, dtype):
    for name, (rows, inputs, outputs) in itertools.product(PROLOGUES, [(1, 203, 130), (7, 64, 35), (4, 3, 30)]):
        x = (5 * torch.randn(rows, inputs * (1 + (name == "swiglu")) + 1) + 1).to(dtype)[:, 1:]
        x[0, 0] = -200  # beyond the range of the exponential
        weight, bias, start = (torch.randn(shape).to(dtype) for shape in [(outputs, inputs), outputs, (rows, outputs)])
        norm = torch.randn(2, inputs).to(dtype)
        prologue = Prologue(name, *{"layernorm": norm, "rmsnorm": (norm[0], None)}.get(name, (None, None)), 0.1)
        output = start.clone()
        bind_linear(x, weight, bias, output, prologue, accumulates=rows > 1)()
        exact, plain = (
            F.linear(PROLOGUES[name](x.to(kind), *norm.to(kind)), weight.to(kind), bias.to(kind)) + start * (rows > 1)
            for kind in (torch.float64, dtype)
        )
        assert_close(output, exact, plain)


@needs_ops
@torch.no_grad()
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("version", ON_CPU[1:], indirect=True)
def test_every_half_precision_value_is_read_and_rounded_as_torch_does(version, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    for factor in (1, 0.3, 1.5):
        row = torch.tensor([[factor]], dtype=dtype)
        expected = (row.float() * every.float().T).to(dtype)
        torch.testing.assert_close(linear(row, every), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"length": 5}, "room for 5 tokens"),
        ({"key": torch.zeros(2, 1, 8)}, r"key is \[2, 1, 8\]"),
        ({"values": torch.zeros(5, 2, 2, 8).half()}, "values is .*float16"),
        ({"query": torch.zeros(2, 3, 8)}, "multiple of K/V heads"),
        ({"visible": torch.ones(2, 2, dtype=torch.bool)}, "visible is"),
        ({"rotation": (torch.zeros(1, 5),) * 2}, "cos is"),
        ({"window": 0}, "window 0"),
        ({"backend": "cuda"}, "cuda version of decode attention is not available"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(change, message):
    arguments = dict(zip(("query", "key", "value"), torch.zeros(3, 2, 2, 8), strict=True))
    arguments |= dict(zip(("keys", "values"), torch.zeros(2, 5, 2, 2, 8), strict=True))
    with pytest.raises(UsageError, match=message):
        decode_attention(**arguments | {"length": 3} | change)


@pytest.mark.skipif(not shutil.which("g++"), reason="no g++")
def test_the_install_built_what_the_compilers_allow():
    assert availability(torch.device("cpu"))["cpp"] is None
    if shutil.which("nvcc"):
        assert availability(torch.device("cuda"))["cuda"] is None
        assert all(f"sm_{number}".encode() in Path(native.ops.__file__).read_bytes() for number in (80, 90))


def test_calls_that_share_masks_keep_their_own_windows_as_the_cache_fills(device):
    (query, key, value), (keys, values) = torch.randn(3, 2, 1, 8), torch.randn(2, 9, 2, 1, 8)
    length, visible = torch.zeros(1, dtype=torch.long), torch.rand(2, 9) < 0.7
    windows, outputs, masks = [None, 3, None, 3], torch.empty(4, 2, 1, 8), {}
    tensors, options = (query, key, value, keys, values), {"visible": visible, "backend": "torch"}
    calls = [
        bind_attention(*tensors, length, output, window=window, masks=masks, **options)
        for output, window in zip(outputs, windows, strict=True)
    ]
    assert len(masks) == 2
    for held in (4, 7):
        length.fill_(held)
        for call, output, window in zip(calls, outputs, windows, strict=True):
            call()
            assert_matches(output, decode_attention(*tensors, held, window=window, **options))
