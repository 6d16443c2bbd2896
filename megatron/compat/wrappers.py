"""The modules in which Megatron-DeepSpeed's scripts wrap a model."""

from argparse import Namespace
from typing import Any

import torch
from torch import Tensor, nn

from megatron.errors import UsageError
from megatron.parallel import Mesh


class Wrapper(nn.Module):
    """It has the state of `module`, under that module's own keys."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = module

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.module(*inputs, **options)

    def set_input_tensor(self, input_tensor: Tensor | list[Tensor | None] | None) -> None:
        self.module.set_input_tensor(input_tensor)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        return self.module.state_dict(*args, **options)

    def load_state_dict(self, *args: Any, **options: Any) -> Any:
        return self.module.load_state_dict(*args, **options)


class Float16Module(Wrapper):
    """Computes in the half precision that `args` names, and takes and gives fp32."""

    def __init__(self, module: nn.Module, args: Namespace) -> None:
        if not (args.fp16 or args.bf16):
            raise UsageError("Float16Module needs --fp16 or --bf16; in fp32, use the model as it is")
        dtype = torch.float16 if args.fp16 else torch.bfloat16
        is_cast = all(parameter.dtype == dtype for parameter in module.parameters())
        super().__init__(module if is_cast else module.to(dtype))
        self._dtype = dtype

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return _cast(self.module(*_cast(inputs, torch.float32, self._dtype), **options), self._dtype, torch.float32)


def _cast(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    """A layer's cache is a subclass of tuple, and stays as it is."""
    if type(value) in (tuple, list):
        return type(value)(_cast(each, source, target) for each in value)
    return value.to(target) if isinstance(value, Tensor) and value.dtype == source else value


class DistributedDataParallel(Wrapper):
    """Gradients lie in the parameters' `grad`, with or without `use_contiguous_buffers`."""

    def __init__(
        self, module: nn.Module, accumulate_allreduce_grads_in_fp32: bool = False, use_contiguous_buffers: bool = False
    ) -> None:
        if accumulate_allreduce_grads_in_fp32 and any(each.dtype != torch.float32 for each in module.parameters()):
            raise UsageError(
                "accumulate_allreduce_grads_in_fp32 is the optimizer's job; give get_megatron_optimizer the bare model"
            )
        super().__init__(module)

    def zero_grad_buffer(self) -> None:
        self.module.zero_grad()

    def allreduce_gradients(self) -> None:
        Mesh.default().reduce_gradients(self.module)
