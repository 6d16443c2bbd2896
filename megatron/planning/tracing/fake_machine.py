"""Makes this process believe, for the rest of its life, that it is one rank among GPUs or CPUs that are not there."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils._device import DeviceContext

from megatron.config.devices import GIB, Device
from megatron.kernels import native
from megatron.kernels.grouped import Groups
from megatron.kernels.routes import Routes
from megatron.parallel import experts
from megatron.parallel.group import Group, even_lengths
from megatron.planning.tracing.fake_tensors import GPU, Tracer
from megatron.planning.tracing.memory import DEVICE
from megatron.planning.tracing.work import Work, count_bytes, tensors_in

_NEEDED_FIRST = (
    "torch.testing._internal.distributed.fake_pg",  # a process group that sends nothing
    "torch.distributed._functional_collectives",  # this and the next give the collectives their shape functions
    "torch.distributed._tools.fake_collectives",
    "torch._dynamo",  # the first optimizer would import it
    "megatron.training.loop",  # DeepSpeed would look for real GPUs if it were imported later
)
# The sizes that multiply to half the FLOPs of each of our own CPU products.
_NATIVE_PRODUCTS = {"Matmul": ("rows", "columns", "depth"), "WidenedProduct": ("rows", "inputs", "outputs")}


def prepare(device: Device) -> None:
    """Imports what a trace needs. DeepSpeed chooses its kind of device as it is imported, so nothing may have yet."""
    os.environ.update(DS_ACCELERATOR="cpu" if device.is_cpu else "cuda", LOCAL_RANK="0", CUDA_VISIBLE_DEVICES="")
    for module in _NEEDED_FIRST:
        import_module(module)


def install(device: Device, rank: int, ranks: int) -> Tracer:
    prepare(device)
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=dist.HashStore())
    tracer = Tracer(has_gpu=not device.is_cpu)
    tracer.__enter__()
    replace_attributes(torch.Tensor, **tracer.tensor_attributes())
    _follow_the_default_device(tracer)
    replace_attributes(Group, gather_objects=lambda group, value: [value] * group.size)
    if device.is_cpu:
        _imitate_the_cpu(tracer)
    else:
        torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device="cuda") shows its copy
        replace_attributes(dist, get_backend_config=_always("cuda:nccl"))
        _imitate_deepspeeds_gpu()
        replace_attributes(import_module("megatron.kernels.fused"), launcher_fault=_always(None))
        _imitate_the_gpu(device)
        _imitate_streams(tracer)
        _choose_cuda_operators()
    _spread_tokens_evenly()
    return tracer


def _follow_the_default_device(tracer: Tracer) -> None:
    """A model that is built on the meta device, for its shapes, takes no memory."""
    call = DeviceContext.__torch_function__

    def call_and_tell(context: DeviceContext, *args: Any, **kwargs: Any) -> Any:
        outer, tracer.default_device = tracer.default_device, context.device
        try:
            return call(context, *args, **kwargs)
        finally:
            tracer.default_device = outer

    replace_attributes(DeviceContext, __torch_function__=call_and_tell)


def _imitate_the_cpu(tracer: Tracer) -> None:
    class Call:
        """Our C++ ops would write to the fake tensors."""

        def __init__(self, op: str, like: Tensor, **fields: Any) -> None:
            self.work = Work("attention", DEVICE, 0) if op.startswith("Flash") else _native_work(op, fields)

        def on_cpu(self) -> None:
            tracer.listener.run(self.work)

    def dropout(tensor: Tensor, probability: float) -> Tensor:
        return tensor * torch.empty_like(tensor).bernoulli_(1 - probability).div_(1 - probability)

    replace_attributes(native, Call=Call)
    replace_attributes(F, dropout=dropout)
    replace_attributes(dist, get_backend=_always("gloo"), get_backend_config=_always("cpu:gloo,cuda:gloo"))


def _native_work(op: str, fields: dict[str, Any]) -> Work:
    moved = count_bytes(tensors_in(list(fields.values())))
    if op not in _NATIVE_PRODUCTS:
        return Work(op, DEVICE, moved)
    return Work("mm", DEVICE, moved, 2 * torch.Size(fields[name] for name in _NATIVE_PRODUCTS[op]).numel())


def _imitate_the_gpu(device: Device) -> None:
    major, minor = divmod(round(10 * device.capability), 10)
    memory = int(device.memory * GIB)
    gpu = SimpleNamespace(name=device.name, major=major, minor=minor, total_memory=memory, multi_processor_count=132)
    replace_attributes(
        torch.cuda,
        _lazy_init=_always(None),
        is_available=_always(True),
        is_bf16_supported=_always(True),
        device_count=_always(1),
        current_device=_always(0),
        set_device=_always(None),
        device_of=_always(nullcontext()),
        get_device_capability=_always((major, minor)),
        get_device_properties=_always(gpu),
        memory_stats=_always({}),
        memory_allocated=_always(0),
        reset_peak_memory_stats=_always(None),
        default_generators=(torch.Generator(),),
        get_rng_state=_always(torch.get_rng_state()),
        set_rng_state=_always(None),
        nvtx=SimpleNamespace(range_push=_always(None), range_pop=_always(None)),
    )
    replace_attributes(torch.backends.cudnn, is_available=_always(True))
    replace_attributes(torch.backends.cuda, can_use_cudnn_attention=_always(True))


def _imitate_deepspeeds_gpu() -> None:
    """Its tensor constructors name no GPU, and torch would ask CUDA for the current one."""
    module = import_module("deepspeed.accelerator.cuda_accelerator")
    replace_attributes(module, pynvml=None)
    for name, dtype in {"ByteTensor": torch.uint8, "FloatTensor": torch.float32}.items():
        make = partial(torch.tensor, dtype=dtype, device=GPU)
        replace_attributes(module.CUDA_Accelerator, **{name: staticmethod(make)})


def _imitate_streams(tracer: Tracer) -> None:
    def wait(*_: Any, **__: Any) -> None:
        tracer.listener.host_waits()

    def wait_on_the_gpu(*_: Any) -> None:
        tracer.listener.stream_waits()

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

    main = Stream()

    @contextmanager
    def use(stream: Stream | None) -> Iterator[None]:
        tracer.listener.uses_side_stream(stream is not None and stream is not main)
        yield
        tracer.listener.uses_side_stream(False)

    replace_attributes(
        torch.cuda,
        synchronize=wait,
        Event=Event,
        Stream=Stream,
        current_stream=_always(main),
        default_stream=_always(main),
        stream=use,
        is_current_stream_capturing=_always(False),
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

    replace_attributes(F, scaled_dot_product_attention=attention, dropout=dropout)


def _spread_tokens_evenly() -> None:
    """The host reads zeros from fake tensors, so no expert would have work. It still reads, so the waits count."""
    exchange_counts, build_routes = experts.exchange_counts, Routes.__init__
    rows_of: WeakKeyDictionary[Groups, int] = WeakKeyDictionary()

    def routes(self: Routes, chosen: Tensor, count: int) -> None:
        build_routes(self, chosen, count)
        rows_of[self.groups] = chosen.numel()

    def lengths(groups: Groups) -> list[int]:
        return even_lengths(rows_of[groups], len(groups.counts().tolist()))

    def counts(groups: Groups, ranks: Group) -> list[list[int]]:
        return [even_lengths(rows_of[groups], len(zeros)) for zeros in exchange_counts(groups, ranks)]

    replace_attributes(Routes, __init__=routes)
    replace_attributes(Groups.lengths, func=lengths)
    replace_attributes(experts, exchange_counts=counts)


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def replace_attributes(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        mock.patch.object(owner, name, value).start()
