"""What a checkpoint can be converted to."""

from dataclasses import dataclass

FORMATS = ("native", "hf", "megatron", "peft")
LOADERS = ("plain", "engine", "pipeline")  # Megatron-DeepSpeed's, each of which reads only its own kind of folder
DTYPE_NAMES = ("fp32", "bf16", "fp16")


@dataclass(frozen=True)
class Target:
    """The layout of Megatron-DeepSpeed's files."""

    tp: int = 1
    pp: int = 1
    qkv_layout: str | None = None
    iteration: int | None = None  # None: a release, which upstream loads without looking for an optimizer
    make_vocab_size_divisible_by: int | None = None  # None: the model's
    loader: str | None = None  # None: plain, or the engine for a model with experts
