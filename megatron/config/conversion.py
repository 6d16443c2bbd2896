"""What a checkpoint can be converted to."""

from dataclasses import dataclass

FORMATS = ("native", "hf", "megatron", "peft")
DTYPE_NAMES = ("fp32", "bf16", "fp16")


@dataclass(frozen=True)
class Target:
    """The layout of Megatron-DeepSpeed's files."""

    tp: int = 1
    pp: int = 1
    qkv_layout: str | None = None
    iteration: int | None = None  # None: a release, which upstream loads without looking for an optimizer
    make_vocab_size_divisible_by: int | None = None  # None: the model's
