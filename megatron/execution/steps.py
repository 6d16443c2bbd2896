"""The three steps of a layer, and the plain way to run them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.execution.context import Context, Past
from megatron.kernels.bound import Kernel, KernelForHeads
from megatron.parallel.heads import Heads
from megatron.parallel.sequence.ring import attention_kernel

QueryKeyValue = tuple[Tensor, Tensor, Tensor]  # each [this rank's tokens, b, this TP rank's heads, d]


@dataclass(frozen=True)
class AttentionSettings:
    """What an execution must know to supply a layer's attention kernel."""

    heads: Heads  # those that this rank attends with, after the sequence strategy's exchange
    window: int | None
    scale: float


class Block(nn.Module, ABC):
    """A module in which tokens meet only in the middle one of three steps: a layer, or its attention alone.

    The first and the last step must treat each token by itself, since an execution may give them any part of the
    sequence, and may run them more than once.
    """

    config: ModelConfig
    layer_number: int

    @abstractmethod
    def before_attention(self, hidden: Tensor, context: Context) -> QueryKeyValue:
        """From the hidden states, [s, b, h], to the queries, keys and values."""

    @abstractmethod
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, past: Past | None = None
    ) -> tuple[Tensor, Past]:
        """The attention output, shaped like the queries, and the cache or `()`."""

    @abstractmethod
    def after_attention(self, hidden: Tensor, attended: Tensor, context: Context) -> Tensor:
        """From the input and the attention output to the block's output, [s, b, h]."""

    @abstractmethod
    def attention_settings(self) -> AttentionSettings: ...

    def run_steps(self, hidden: Tensor, context: Context, past: Past | None) -> tuple[Tensor, Past]:
        heads = self.before_attention(hidden, context)
        query, key, value = heads
        attended, present = self.attend(query, key, value, context, past)
        return self.after_attention(residual_of(heads, hidden), attended, context), present

    def can_compile(self) -> bool:
        return True


# A way to run a block. It returns the block's output, and its cache or `()`.
Execution = Callable[[Block, Tensor, Context, Past | None], tuple[Tensor, Past]]


def run_plainly(block: Block, hidden: Tensor, context: Context, past: Past | None) -> tuple[Tensor, Past]:
    return block.run_steps(hidden, layer_context(block, context), past)


def layer_context(block: Block, context: Context) -> Context:
    """The context with this layer's rotation and dropout, and with its attention kernel unless FPDT has brought one."""
    dropouts = {branch: context.hidden_dropout(block.layer_number, branch) for branch in ("attention", "mlp")}
    return replace(
        context,
        rotation=context.rotation_of(block.layer_number - 1),
        kernel_for_heads=context.kernel_for_heads or _attention_over_all_keys(block, context),
        branch_dropouts={branch: dropout for branch, dropout in dropouts.items() if dropout},
        adapter_dropouts=context.dropouts_for_adapters(block.layer_number),
        routing=context.routing if block.config.experts_in(block.layer_number - 1) else None,
    )


def _attention_over_all_keys(block: Block, context: Context) -> KernelForHeads:
    settings = block.attention_settings()

    new, ranks = sum(context.sp_lengths), context.mesh.cp_group

    def kernel_for_heads(heads: range) -> Kernel:
        return attention_kernel(
            ranks,
            queries=new,
            keys=context.past_length + new,
            holds_all_keys=context.has_cache,
            mask=context.mask.with_window(settings.window).for_heads(heads),
            scale=settings.scale,
            dropout=context.attention_dropout(block.layer_number, "scores", heads.start),
            backend=context.config.attention_backend,
        )

    return kernel_for_heads


class WithResidual(QueryKeyValue):
    """Queries, keys and values that also carry their step's input as the fused norm has passed it through.

    The values are the input's. If the residual connection starts from this tensor, the norm's backward kernel adds the
    two gradients of the input, which saves a pass over memory.
    """

    source: Tensor
    residual: Tensor

    @classmethod
    def of(cls, heads: QueryKeyValue, source: Tensor, residual: Tensor) -> "WithResidual":
        result = cls(heads)
        result.source, result.residual = source, residual
        return result


def residual_of(heads: QueryKeyValue, hidden: Tensor) -> Tensor:
    return heads.residual if isinstance(heads, WithResidual) and heads.source is hidden else hidden
