"""CUDA tensors with shapes and no values, beside CPU tensors that are real.

So the host's own work, such as planning attention from a batch's documents, is done as in a real run. Whatever the host
reads from the GPU counts as a wait, and is zero. An operator whose result's shape depends on values fails.

torch's own FakeTensor cannot serve, because autograd aborts on a CUDA tensor where there is no GPU. These are meta
tensors that tell Python code that they are on the GPU.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import TensorBase
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tracing.counts import Counts, is_fake

GPU, META = torch.device("cuda", 0), torch.device("meta")
aten = torch.ops.aten


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self.graphs: list[Counts] = []  # what each CUDA graph has recorded
        self._is_in_operator = False
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._live: dict[int, int] = {}  # the bytes of each allocation, by its id
        self._live_bytes = 0
        self._pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def tensor_attributes(self) -> dict[str, Any]:
        """What to replace in `torch.Tensor`. torch's shape functions, which run within an operator, see the truth."""

        def is_cuda(tensor: Tensor) -> bool:
            return is_fake(tensor) and not self._is_in_operator

        def to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return TensorBase.to(tensor, *map(_as_meta, args), **{name: _as_meta(kwargs[name]) for name in kwargs})

        return {
            "device": property(lambda tensor: GPU if is_cuda(tensor) else TensorBase.device.__get__(tensor)),
            "is_cuda": property(is_cuda),
            "is_meta": property(lambda tensor: is_fake(tensor) and self._is_in_operator),
            "to": to,
        }

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        outer, self.counts = self.counts, Counts(peak_bytes=self._live_bytes)
        yield self.counts
        self.counts = outer

    def forget_memory(self) -> None:
        """Leave what has been allocated so far out of later peaks."""
        self._live.clear()
        self._live_bytes = 0

    def __torch_dispatch__(
        self, operator: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._is_in_operator = True
        try:
            return self._run(operator, args, dict(kwargs or {}))
        finally:
            self._is_in_operator = False

    def _run(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator is aten.zeros_like.default and kwargs.get("device") == META:
            return operator(*args, **kwargs)  # DeepSpeed's record of a shape, which is a meta tensor in a real run too
        if "device" in kwargs:
            kwargs["device"] = _as_meta(kwargs["device"])
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if kwargs.get("device") != META and not any(map(is_fake, tensors)):
            return self._on_host(operator, args, kwargs)
        if operator is aten._local_scalar_dense.default:
            self.counts.add_wait()
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        if operator is aten.empty_like.default and kwargs.get("device") not in (None, META):
            options = {"dtype": args[0].dtype, "device": kwargs["device"], "pin_memory": kwargs.get("pin_memory")}
            return self._on_host(aten.empty.memory_format, [args[0].shape], options)
        if operator is aten.record_stream.default:
            return None
        if operator in (aten._to_copy.default, aten.copy_.default):
            result = self._copy(operator, args, kwargs)
        else:
            if operator is not aten.empty_like.default and any(each.is_cpu and each.dim() for each in tensors):
                self.counts.add_wait()  # as for an index on the host, which torch copies first
            result = operator(*args, **kwargs)
        self.counts.add_operator(operator, args, kwargs, result)
        self._hold(result)
        return result

    def _on_host(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        pins = kwargs.pop("pin_memory", False)
        result = operator(*args, **kwargs)
        if pins:
            self._pinned.add(result.untyped_storage())
        return result

    def _copy(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Between the host and the GPU, only a non-blocking copy with pinned memory lets the host go on."""
        if operator is aten.copy_.default:
            target, source, non_blocking = args[0], args[1], any(args[2:])
        else:
            source, non_blocking = args[0], kwargs.get("non_blocking", False)
            device, dtype = kwargs.get("device") or source.device, kwargs.get("dtype") or source.dtype
            if device == source.device:
                return operator(*args, **kwargs)
            options = {"dtype": dtype, "device": device, "pin_memory": non_blocking}
            target = self._on_host(aten.zeros.default, [source.shape], options)
        for tensor in (target, source):
            if not is_fake(tensor) and not (non_blocking and tensor.untyped_storage() in self._pinned):
                self.counts.add_wait()
        return target

    def _hold(self, result: Any) -> None:
        """Count each new allocation until it is freed."""
        for tensor in tree_leaves(result):
            if is_fake(tensor) and (storage := tensor.untyped_storage()) not in self._storages:
                self._storages.add(storage)
                self._live[id(storage)] = storage.nbytes()
                self._live_bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.counts.peak_bytes = max(self.counts.peak_bytes, self._live_bytes)

    def _free(self, allocation: int) -> None:
        self._live_bytes -= self._live.pop(allocation, 0)


def _as_meta(value: Any) -> Any:
    return META if isinstance(value, str | torch.device) and torch.device(value).type == "cuda" else value
