"""`ModelConfig`: a model's architecture, training settings and execution, as one flat value."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from megatron.config.architecture import RESOLVED_AS
from megatron.config.execution import ExecutionConfig
from megatron.config.experts import ExpertsConfig, RoutingConfig
from megatron.config.rules import Fraction, NotNegative, Size
from megatron.errors import UsageError

if TYPE_CHECKING:  # torch takes seconds to import, and preprocessing reads configs without it
    import torch


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(RoutingConfig):
    """Settings that a checkpoint records, and that a later run may change without changing what the weights mean."""

    attention_dropout: Fraction[float] = 0.1
    hidden_dropout: Fraction[float] = 0.1
    embedding_dropout: float | None = None  # None: as hidden_dropout. It has no flag
    lora_dropout: Fraction[float] = 0.0
    init_method_std: NotNegative[float] = 0.02
    fp16: bool = False
    bf16: bool = False
    make_vocab_size_divisible_by: Size = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fp16 and self.bf16:
            raise UsageError("--fp16 and --bf16 exclude each other; keep one")
        if not 0 <= (self.embedding_dropout or 0) < 1:
            raise UsageError(f"embedding_dropout must be at least 0 and below 1, not {self.embedding_dropout}")

    @property
    def params_dtype(self) -> "torch.dtype":
        import torch

        if self.fp16:
            return torch.float16
        return torch.bfloat16 if self.bf16 else torch.float32


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ExecutionConfig, TrainingConfig, ExpertsConfig):
    """A GPT or Llama model. The three sizes that default to 0 are derived from the others."""

    @property
    def architecture(self) -> dict[str, Any]:
        """What the weights mean. Two configs compute the same in evaluation exactly when these are equal.

        A field counts unless it is known not to, so a new one is compared without being listed anywhere.
        """
        left_out = {*RUN_FIELDS, *self._unused_fields()}
        names = [RESOLVED_AS.get(field.name, field.name) for field in fields(self) if field.name not in left_out]
        return {name: getattr(self, name) for name in names}

    @property
    def samples_second_expert(self) -> bool:
        return self.topk == 2 and self.moe_top2_2nd_expert_sampling


EXECUTION_FIELDS = tuple(field.name for field in fields(ExecutionConfig))
# A run chooses these. All other fields belong to the weights.
RUN_FIELDS = (*EXECUTION_FIELDS, *(field.name for field in fields(TrainingConfig)))
ARCHITECTURE_FIELDS = tuple(field.name for field in fields(ModelConfig) if field.name not in RUN_FIELDS)


def precision_fields(dtype: "torch.dtype") -> dict[str, Any]:
    import torch

    return {"fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16}
