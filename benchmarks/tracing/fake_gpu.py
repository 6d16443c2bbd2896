"""Makes this process believe, for the rest of its life, that it is one rank among H100s that talk over NCCL.

This package uses private parts of torch. tests/test_budgets.py fails if one moves.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tracing.fake_tensors import Tracer

MEMORY = 80 * 2**30
_NEEDED_FIRST = (
    "torch.testing._internal.distributed.fake_pg",  # a process group that sends nothing
    "torch.distributed._functional_collectives",  # this and the next give the collectives their shape functions
    "torch.distributed._tools.fake_collectives",
    "megatron.training.loop",  # DeepSpeed would look for real GPUs if it were imported later
)


def install(rank: int, ranks: int) -> Tracer:
    os.environ.update(DS_ACCELERATOR="cuda", LOCAL_RANK="0", CUDA_VISIBLE_DEVICES="")
    for module in _NEEDED_FIRST:
        import_module(module)
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=dist.HashStore())
    tracer = Tracer()
    tracer.__enter__()
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device="cuda") shows its copy to the tracer
    _replace(torch.Tensor, **tracer.tensor_attributes())
    _replace(dist, get_backend_config=_always("cuda:nccl"))
    _replace(import_module("deepspeed.accelerator.cuda_accelerator"), pynvml=None)
    _replace(import_module("megatron.kernels.fused"), launcher_fault=_always(None))
    _imitate_the_device()
    _imitate_streams(tracer)
    _choose_cuda_operators()
    _spread_tokens_evenly()
    return tracer


def _imitate_the_device() -> None:
    gpu = SimpleNamespace(name="H100", major=9, minor=0, total_memory=MEMORY, multi_processor_count=132)
    _replace(
        torch.cuda,
        _lazy_init=_always(None),
        is_available=_always(True),
        is_bf16_supported=_always(True),
        device_count=_always(1),
        current_device=_always(0),
        set_device=_always(None),
        device_of=_always(nullcontext()),
        get_device_capability=_always((9, 0)),
        get_device_properties=_always(gpu),
        memory_stats=_always({}),
        memory_allocated=_always(0),
        reset_peak_memory_stats=_always(None),
        default_generators=(torch.Generator(),),
        get_rng_state=_always(torch.get_rng_state()),
        set_rng_state=_always(None),
        nvtx=SimpleNamespace(range_push=_always(None), range_pop=_always(None)),
    )
    _replace(torch.backends.cudnn, is_available=_always(True))
    _replace(torch.backends.cuda, can_use_cudnn_attention=_always(True))


def _imitate_streams(tracer: Tracer) -> None:
    def wait(*_: Any, **__: Any) -> None:
        tracer.counts.add_wait()

    def wait_on_the_gpu(*_: Any) -> None:
        tracer.counts.add_stream_wait()

    class Event:
        __init__ = record = _always(None)
        synchronize = wait
        query = _always(True)

    class Stream(torch.Stream):
        synchronize = wait
        wait_stream = wait_event = wait_on_the_gpu  # type: ignore[assignment]
        record_event = _always(Event())

        def __new__(cls, *_: Any, **__: Any) -> "Stream":
            return super().__new__(cls, device="cpu")

    class Graph:
        def replay(self) -> None:
            tracer.counts.launches["graph"] += 1

    @contextmanager
    def record(*_: Any, **__: Any) -> Iterator[None]:
        with tracer.counting() as recorded:
            yield
        tracer.graphs.append(recorded)

    _replace(
        torch.cuda,
        synchronize=wait,
        Event=Event,
        Stream=Stream,
        current_stream=_always(Stream()),
        default_stream=_always(Stream()),
        stream=_always(nullcontext()),
        is_current_stream_capturing=_always(False),
        CUDAGraph=Graph,
        graph=record,
    )


def _choose_cuda_operators() -> None:
    """torch's C++ picks a fused operator for these on a GPU, and several plain ones for the meta device."""

    def attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, *, scale: float) -> Tensor:
        bias = visible
        if visible.dtype == torch.bool:
            bias = torch.where(visible, query.new_zeros(()), -torch.inf)
        bias = bias.expand(*query.shape[:3], -1)
        return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, False, scale=scale)[0]

    def dropout(tensor: Tensor, probability: float) -> Tensor:
        return torch.native_dropout(tensor, probability, True)[0]

    _replace(F, scaled_dot_product_attention=attention, dropout=dropout)


def _spread_tokens_evenly() -> None:
    """The host reads zeros from this GPU, by which no expert would have work. It still reads, so the waits count."""
    from megatron.kernels.grouped import Groups
    from megatron.kernels.routes import Routes
    from megatron.parallel import experts
    from megatron.parallel.group import Group, even_lengths

    exchange_counts, build_routes = experts.exchange_counts, Routes.__init__
    rows_of: WeakKeyDictionary[Groups, int] = WeakKeyDictionary()

    def routes(self: Routes, chosen: Tensor, count: int) -> None:
        build_routes(self, chosen, count)
        rows_of[self.groups] = chosen.numel()

    def lengths(groups: Groups) -> list[int]:
        return even_lengths(rows_of[groups], len(groups.counts().tolist()))

    def counts(groups: Groups, ranks: Group) -> list[list[int]]:
        return [even_lengths(rows_of[groups], len(zeros)) for zeros in exchange_counts(groups, ranks)]

    _replace(Routes, __init__=routes)
    _replace(Groups.lengths, func=lengths)
    _replace(experts, exchange_counts=counts)


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        mock.patch.object(owner, name, value).start()
