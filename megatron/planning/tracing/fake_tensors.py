"""Tensors with shapes and no values: all of a GPU's, and the host's floating-point ones.

The host's integers are real, so its own work, such as planning attention from a batch's documents, is done as in a real
run. Whatever it reads from a fake tensor is zero. An operator whose result's shape depends on values fails.

torch's own FakeTensor cannot serve, because autograd aborts on a CUDA tensor where there is no GPU. These are meta
tensors that tell Python code that they are elsewhere.
"""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import TensorBase
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from megatron.planning.tracing.memory import DEVICE, HOST, Memory, is_fake
from megatron.planning.tracing.shapes import Recipe, recipe_for, signature
from megatron.planning.tracing.work import Message, Work, count_bytes, describe_message, describe_work, tensors_in

GPU, CPU, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
aten = torch.ops.aten


class Listener:
    """Is told what the traced code asks of the machine."""

    def run(self, work: Work) -> None: ...

    def send(self, message: Message, result: Any) -> None: ...

    def await_message(self, result: Tensor) -> None: ...

    def host_waits(self) -> None:
        """For the GPU."""

    def stream_waits(self) -> None:
        """For another stream."""

    def uses_side_stream(self, is_used: bool) -> None: ...


class Tracer(TorchDispatchMode):
    def __init__(self, has_gpu: bool) -> None:
        super().__init__()
        self.listener, self.memory = Listener(), Memory()
        self.default_device: torch.device | None = None  # of the `with torch.device(...)` that an operator is called in
        self._has_gpu, self._host = has_gpu, HOST if has_gpu else DEVICE
        self._is_in_operator = False
        self._moves_to_gpu = False  # while `Tensor.to` takes a fake tensor from the host, which is meta to meta
        self._known: dict[Hashable, tuple[Recipe, Work | None]] = {}

    def tensor_attributes(self) -> dict[str, Any]:
        """What to replace in `torch.Tensor`. torch's shape functions, which run within an operator, see the truth."""

        def pin_memory(tensor: Tensor) -> Tensor:
            return torch.empty_like(tensor, device=CPU, pin_memory=True)

        def tolist(tensor: Tensor) -> Any:
            if self._is_on_gpu(tensor):
                self.listener.host_waits()
                self.listener.run(Work("_to_copy", DEVICE, tensor.nbytes, copied=tensor.nbytes))
            return TensorBase.tolist(self._real_zeros(tensor) if is_fake(tensor) else tensor)

        return {
            "device": property(self._device_of),
            "is_cuda": property(lambda tensor: self._device_of(tensor) is GPU),
            "is_cpu": property(lambda tensor: self._device_of(tensor) is CPU),
            "is_meta": property(lambda tensor: self._device_of(tensor) is META),
            "to": lambda tensor, *args, **kwargs: self._to(tensor, *args, **kwargs),
            "cpu": lambda tensor: self._to(tensor, CPU),
            "pin_memory": pin_memory,
            "is_pinned": lambda tensor: self._is_pinned(tensor),
            "tolist": tolist,
            "__repr__": lambda tensor, **_: f"tensor of shape {list(tensor.shape)}",  # DeepSpeed formats some
        }

    def _place_of(self, tensor: Tensor) -> int | None:
        """None for what is a meta tensor in a real run too."""
        if not is_fake(tensor):
            return self._host
        allocation = self.memory.find(tensor)
        return allocation.place if allocation else None

    def _is_on_gpu(self, tensor: Tensor) -> bool:
        return self._has_gpu and self._place_of(tensor) == DEVICE

    def _is_pinned(self, tensor: Tensor) -> bool:
        allocation = self.memory.find(tensor)
        return allocation is not None and allocation.is_pinned

    def _device_of(self, tensor: Tensor) -> torch.device:
        if not is_fake(tensor):
            return CPU
        place = None if self._is_in_operator else self._place_of(tensor)
        if place is None:
            return META
        return CPU if place == self._host else GPU

    def _to(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        options: Any = {"dtype": dtype or tensor.dtype, "non_blocking": non_blocking, "memory_format": memory_format}
        if args and isinstance(args[0], Tensor):
            device = args[0].device
        if device is None or device.type == tensor.device.type:
            return TensorBase.to(tensor, copy=copy, **options)
        self._moves_to_gpu = device.type == "cuda"
        try:
            return TensorBase.to(tensor, META if self._moves_to_gpu else device, copy=True, **options)
        finally:
            self._moves_to_gpu = False

    def __torch_dispatch__(
        self, operator: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._is_in_operator = True
        try:
            if operator.is_view or operator.namespace in ("prim", "profiler"):
                return operator(*args, **(kwargs or {}))
            if "c10d" in operator.namespace:
                return self._communicate(operator, args, kwargs or {})
            return self._compute(operator, args, dict(kwargs or {}))
        finally:
            self._is_in_operator = False

    def _communicate(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator is torch.ops._c10d_functional.wait_tensor.default:
            self.listener.await_message(args[0])
            return args[0]
        result = operator(*args, **kwargs)
        for tensor in tensors_in(result):
            self.memory.hold(tensor, DEVICE if is_fake(tensor) else self._host)
        self.listener.send(describe_message(operator, args, kwargs, result), result)
        return result

    def _compute(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        device = kwargs.get("device")
        # The second is DeepSpeed's record of a shape.
        if device == META and (self.default_device == META or operator is aten.zeros_like.default):
            return operator(*args, **kwargs)
        if operator is aten.record_stream.default:
            return None
        pins = bool(kwargs.pop("pin_memory", False))
        tensors: list[Tensor] = []
        key = operator, signature(args, tensors), signature(tuple(kwargs.items()), tensors)
        places = tuple([self._place_of(tensor) for tensor in tensors])
        place = self._place_of_result(device, tensors, places)
        if place is None:
            return operator(*args, **kwargs)
        if operator is aten._local_scalar_dense.default and is_fake(args[0]):
            if self._is_on_gpu(args[0]):
                self.listener.host_waits()
            return torch.zeros((), dtype=args[0].dtype, device=CPU).item()

        if operator is aten._to_copy.default and place != places[0]:
            pins = place == HOST and kwargs.get("non_blocking", False)
        if not self._has_fake_result(operator, args, kwargs, tensors, place):
            result = self._run_on_real_tensors(operator, args, kwargs, tensors)
            work = None
        elif known := self._known.get((key, places, place)):
            result, work = known[0](tensors), known[1]
        else:
            result, work = self._run_shape_function((key, places, place), operator, args, kwargs, tensors, place)
        for tensor in tensors_in(result):
            self.memory.hold(tensor, place, pins)

        if self._has_gpu and (HOST in places or place == HOST) and (DEVICE in places or place == DEVICE):
            work = self._cross(operator, args, kwargs, tensors, result, work)
        if work:
            self.listener.run(work)
        return result

    def _place_of_result(
        self, device: torch.device | None, tensors: Sequence[Tensor], places: Sequence[int | None]
    ) -> int | None:
        if device is not None and device.type == "cpu":
            return self._host
        if device is not None and (device.type == "cuda" or self._moves_to_gpu):
            return DEVICE
        if DEVICE in places:
            return DEVICE
        if None in places:
            return None
        # torch's C++ asks for a meta tensor where it means the place of a fake one.
        return self._host if device is None or any(map(is_fake, tensors)) else DEVICE

    def _has_fake_result(
        self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Tensor], place: int
    ) -> bool:
        if _writes_first_argument(operator) and isinstance(args[0], Tensor):
            return is_fake(args[0])
        device = kwargs.get("device")
        if place != self._host or device == META:
            return True
        if device is None:
            return any(map(is_fake, tensors))
        return (kwargs.get("dtype") or _usual_dtype(operator, args, tensors)).is_floating_point

    def _run_on_real_tensors(
        self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Tensor]
    ) -> Any:
        if any(map(is_fake, tensors)):
            args, kwargs = tree_map_only(Tensor, lambda t: self._real_zeros(t) if is_fake(t) else t, (args, kwargs))
        return operator(*args, **kwargs)

    def _run_shape_function(
        self,
        key: Hashable,
        operator: OpOverload,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: Sequence[Tensor],
        place: int,
    ) -> tuple[Any, Work | None]:
        shapes = [tensor.shape for tensor in tensors]
        fake_args, fake_kwargs = tree_map_only(Tensor, _as_meta, (args, kwargs))
        if "device" in kwargs:
            fake_kwargs["device"] = META
        result = operator(*fake_args, **fake_kwargs)
        work = describe_work(operator, args, kwargs, result, place, lambda tensor: self._place_or(tensor, place))
        changes_a_view = torch.Tag.inplace_view in operator.tags or shapes != [tensor.shape for tensor in tensors]
        if not changes_a_view and (recipe := recipe_for(result, tensors)):
            self._known[key] = recipe, work
        return result, work

    def _place_or(self, tensor: Tensor, default: int) -> int:
        place = self._place_of(tensor)
        return default if place is None else place

    def _cross(
        self,
        operator: OpOverload,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: Sequence[Tensor],
        result: Any,
        work: Work | None,
    ) -> Work | None:
        """For an operator with tensors on both sides. Only a non-blocking copy of pinned memory lets the host go on."""
        if operator not in (aten.copy_.default, aten._to_copy.default):
            on_host = [tensor for tensor in tensors if self._place_of(tensor) == HOST]
            if operator is not aten.empty_like.default and any(tensor.dim() for tensor in on_host):
                self.listener.host_waits()  # as for an index on the host, which torch copies first
            return work
        source = args[1] if operator is aten.copy_.default else args[0]
        on_host, on_gpu = (result, source) if self._is_on_gpu(source) else (source, result)
        if not ((kwargs.get("non_blocking") or any(args[2:])) and self._is_pinned(on_host)):
            self.listener.host_waits()
        size = count_bytes([on_gpu])
        return Work(operator.overloadpacket.__name__, DEVICE, size, copied=size)

    def _real_zeros(self, tensor: Tensor) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return torch.zeros((), dtype=tensor.dtype, device=CPU).expand(tensor.shape)


@cache
def _writes_first_argument(operator: OpOverload) -> bool:
    arguments = operator._schema.arguments
    return bool(arguments) and arguments[0].alias_info is not None and arguments[0].alias_info.is_write


def _usual_dtype(operator: OpOverload, args: Sequence[Any], tensors: Sequence[Tensor]) -> torch.dtype:
    """Of an operator that was told a device and no dtype."""
    if tensors:
        return tensors[0].dtype
    name = operator.overloadpacket.__name__
    if name in ("arange", "full"):
        return torch.get_default_dtype() if any(isinstance(each, float) for each in args) else torch.int64
    return torch.int64 if name in ("randint", "randperm") else torch.get_default_dtype()


def _as_meta(tensor: Tensor) -> Tensor:
    """A real number without dimensions stays, since torch promotes its dtype by other rules."""
    if is_fake(tensor) or not tensor.dim():
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
