"""The compiled module of ops/, which an install without a compiler lacks."""

import importlib
import os
from collections.abc import Callable, Iterable
from itertools import groupby
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor

Bound = Callable[[], object]
DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

ops: Any  # the compiled module, which has no stubs, or None
try:
    # After torch, so that it finds torch's OpenMP library loaded.
    ops, MISSING = importlib.import_module("megatron._ops"), None
except ModuleNotFoundError:
    ops, MISSING = None, "Lockstep was installed without a C++ compiler that has OpenMP; install it again with one"
except ImportError as error:
    ops, MISSING = None, f"megatron._ops does not load ({error}); install Lockstep again"


def allowed_instructions() -> set[str]:
    """Which of "half precision" and "amx" the user lets torch use. Our ops keep to the same limit."""
    limit = os.getenv("ONEDNN_MAX_CPU_ISA", "").upper()
    if limit in ("", "ALL", "DEFAULT") or "AMX" in limit:
        return {"half precision", "amx"}
    is_old = limit in ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")
    return set() if is_old else {"half precision"}


def _best_instruction_set() -> int:
    return 1 if ops and ops.instruction_sets()[0] == "amx" and "amx" not in allowed_instructions() else 0


instruction_set = _best_instruction_set()  # an index into ops.instruction_sets(), whose first is the fastest


def availability(device: torch.device) -> dict[str, str | None]:
    """For each version of decode attention, None or why it cannot run on this device."""
    no_cuda_op = None if ops and hasattr(ops.Attention, "run_on_cuda") else "Lockstep was installed without nvcc"
    return {
        "cpp": MISSING or (None if device.type == "cpu" else "it runs on the CPU"),
        "cuda": MISSING or no_cuda_op or (None if device.type == "cuda" else "it needs a GPU"),
        "torch": None,
    }


def reads(*tensors: Tensor | None) -> bool:
    """Whether the ops can take these tensors as they lie."""
    given = [tensor for tensor in tensors if tensor is not None]
    kind = given[0].dtype, given[0].device
    is_plain = all((each.dtype, each.device) == kind and each.stride(-1) == 1 and each.numel() for each in given)
    return ops is not None and kind[0] in DTYPES and is_plain


def is_in_host_memory(tensor: Tensor) -> bool:
    """A subclass, such as a fake tensor, may have no memory."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu


def takes_on_cpu(tensor: Tensor) -> bool:
    """Whether the ops can compute with it, in some layout."""
    is_plain = is_in_host_memory(tensor) and tensor.dtype in DTYPES and tensor.numel() > 0
    return ops is not None and is_plain and not _is_traced()


def _is_traced() -> bool:
    """Tracers and `torch.func` follow only torch's operators, and would miss what an op writes.

    torch has no public way to ask. tests/model/test_tracing.py fails if these move.
    """
    if torch.compiler.is_compiling():  # its callers leave the ops out, or wrap them in an operator
        return False
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def with_unit_stride(tensor: Tensor) -> Tensor:
    """The ops take any strides but the last."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


class Call:
    """One op with its addresses fixed. It holds the tensors, so that their memory stays."""

    def __init__(self, op: str, like: Tensor, **fields: Any) -> None:
        self._problem = getattr(ops, op)(dtype=getattr(ops.Dtype, DTYPES[like.dtype]), **fields)
        self._fields, self._device = fields, like.device

    def on_cpu(self) -> None:
        self._problem.run_on_cpu(torch.get_num_threads(), instruction_set)

    def on_cuda(self) -> None:
        with torch.cuda.device(self._device):
            self._problem.run_on_cuda(torch.cuda.current_stream().cuda_stream)


def join_calls(calls: Iterable[Bound]) -> list[Bound]:
    """The same work, in which each run of the CPU's decoding ops is one call that does not return to Python."""
    joined: list[Bound] = []
    for is_native, run in groupby(calls, lambda call: getattr(call, "__func__", None) is Call.on_cpu):
        if is_native:
            joined.append(_Sequence([cast(MethodType, call).__self__ for call in run]).on_cpu)
        else:
            joined.extend(run)
    return joined


class _Sequence(Call):
    def __init__(self, calls: list[Any]) -> None:
        self._problem = ops.Sequence(calls=[call._problem for call in calls])
        self._calls = calls  # which hold the tensors
