"""What a model is. Fields are named as Megatron-DeepSpeed names its parsed flags."""

from dataclasses import dataclass
from typing import Any

import torch

from megatron.errors import UsageError

_SIZES = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "make_vocab_size_divisible_by",
    "recompute_num_layers",
    "ds_sequence_parallel_fpdt_chunk_size",
)
_OPTIONAL_SIZES = ("num_key_value_heads", "kv_channels", "ffn_hidden_size", "vocab_size", "max_position_embeddings")
# These decide where and when the model is computed, never what it computes.
EXECUTION_FIELDS = (
    "sequence_parallel",
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
    "checkpoint_in_cpu",
    "ds_sequence_parallel_fpdt",
    "ds_sequence_parallel_fpdt_chunk_size",
    "ds_sequence_parallel_fpdt_offloading",
    "attention_backend",
    "fused_kernels",
    "compile",
)
# These belong to a run. All other fields belong to the weights, and come with a checkpoint.
RUN_FIELDS = (
    *EXECUTION_FIELDS,
    *("attention_dropout", "hidden_dropout", "embedding_dropout", "init_method_std", "fp16", "bf16"),
    "make_vocab_size_divisible_by",
)
ATTENTION_BACKENDS = ("auto", "torch", "triton", "reference")
_CHOICES = {
    "normalization": ("layernorm", "rmsnorm"),
    "recompute_granularity": (None, "full", "selective"),
    "rope_scaling": (None, "linear", "llama3"),
    "recompute_method": (None, "uniform", "block"),
    "attention_backend": ATTENTION_BACKENDS,
}


def precision_fields(dtype: torch.dtype) -> dict[str, Any]:
    return {"fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16}


def flag(field: str) -> str:
    """How a field is spelled on the command line, for messages."""
    return "--" + field.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A GPT or Llama model. The three sizes that default to 0 are derived from the others."""

    num_layers: int
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int = 0
    kv_channels: int = 0
    ffn_hidden_size: int = 0
    vocab_size: int | None = None  # the true vocabulary; only GPTModel needs it
    max_position_embeddings: int | None = None  # only learned positions need it
    make_vocab_size_divisible_by: int = 128

    normalization: str = "layernorm"
    layernorm_epsilon: float = 1e-5
    swiglu: bool = False
    openai_gelu: bool = False
    bias_gelu_fusion: bool = True
    add_bias_linear: bool = True
    add_position_embedding: bool = True
    use_rotary_position_embeddings: bool = False
    rope_theta: float = 10000.0
    rotary_percent: float = 1.0
    untie_embeddings_and_output_weights: bool = False

    # What Hugging Face's models need. These have no flags: a run takes them from the checkpoint that it loads.
    add_qkv_bias: bool | None = None  # None: as add_bias_linear
    attention_scale: float | None = None  # None: 1 / sqrt(head size)
    attention_window: int | None = None  # a token sees this many, itself included
    attention_window_layers: tuple[int, ...] | None = None  # counted from 0; None: all
    rope_scaling: str | None = None
    rope_scaling_factor: float = 1.0
    rope_low_freq_factor: float = 1.0  # this and the next two are for llama3 scaling
    rope_high_freq_factor: float = 4.0
    rope_original_max_position_embeddings: int = 8192
    embedding_dropout: float | None = None  # None: as hidden_dropout
    embedding_padding_id: int | None = None  # looking this word up gives its row no gradient

    attention_dropout: float = 0.1
    hidden_dropout: float = 0.1
    init_method_std: float = 0.02
    fp16: bool = False
    bf16: bool = False

    sequence_parallel: bool = False
    recompute_granularity: str | None = None
    recompute_method: str | None = None
    recompute_num_layers: int = 1
    checkpoint_in_cpu: bool = False
    ds_sequence_parallel_fpdt: bool = False
    ds_sequence_parallel_fpdt_chunk_size: int = 65536
    ds_sequence_parallel_fpdt_offloading: bool = False
    attention_backend: str = "auto"
    fused_kernels: bool = True
    compile: bool = False

    def __post_init__(self) -> None:
        self._check_values()
        heads = self.num_attention_heads
        if not self.kv_channels and self.hidden_size % heads:
            raise UsageError(
                f"--hidden-size {self.hidden_size} is not a multiple of --num-attention-heads {heads}; "
                "change one, or give the head size with --kv-channels"
            )
        self._derive("kv_channels", self.hidden_size // heads)
        self._derive("num_key_value_heads", heads)
        self._derive("ffn_hidden_size", 8 * self.hidden_size // 3 // 64 * 64 if self.swiglu else 4 * self.hidden_size)
        if self.attention_window_layers is not None:
            object.__setattr__(self, "attention_window_layers", tuple(self.attention_window_layers))
        self._check_combinations()
        self._check_variants()

    def _derive(self, field: str, value: Any) -> None:
        if not getattr(self, field):
            object.__setattr__(self, field, value)

    def _check_values(self) -> None:
        for field in (*_SIZES, *(field for field in _OPTIONAL_SIZES if getattr(self, field))):
            size = getattr(self, field)
            if not isinstance(size, int) or size < 1:
                raise UsageError(f"{flag(field)} must be a positive whole number, not {size!r}")
        for field, choices in _CHOICES.items():
            if getattr(self, field) not in choices:
                raise UsageError(f"{flag(field)} {getattr(self, field)!r} is not one of {choices}")
        for field in ("attention_dropout", "hidden_dropout"):
            if not 0 <= getattr(self, field) < 1:
                raise UsageError(f"{flag(field)} must be at least 0 and below 1, not {getattr(self, field)}")
        for field in ("layernorm_epsilon", "init_method_std"):
            if not getattr(self, field) >= 0:
                raise UsageError(f"{flag(field)} must not be negative, but is {getattr(self, field)}")

    def _check_combinations(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise UsageError(
                f"--num-attention-heads {self.num_attention_heads} is not a multiple of "
                f"--num-key-value-heads {self.num_key_value_heads}"
            )
        if not self.ffn_hidden_size:
            raise UsageError(
                f"--swiglu's default width is 0 at --hidden-size {self.hidden_size}; give --ffn-hidden-size"
            )
        if self.fp16 and self.bf16:
            raise UsageError("--fp16 and --bf16 exclude each other; keep one")
        if self.swiglu and self.openai_gelu:
            raise UsageError("--swiglu and --openai-gelu each choose the activation; keep one")
        if not self.use_rotary_position_embeddings:
            return
        if not self.rope_theta > 0:
            raise UsageError(f"--rotary-position-embeddings-theta must be positive, not {self.rope_theta}")
        if not 0 < self.rotary_percent <= 1 or self.rotary_channels % 2 or not self.rotary_channels:
            raise UsageError(
                f"--rotary-percent {self.rotary_percent} of a head of {self.kv_channels} channels is "
                f"{self.rotary_channels}; rotary needs an even number, from 2 to the head size"
            )

    def _check_variants(self) -> None:
        for field in ("attention_scale", "attention_window", "rope_scaling_factor", "rope_low_freq_factor"):
            if getattr(self, field) is not None and not getattr(self, field) > 0:
                raise UsageError(f"{field} must be positive, not {getattr(self, field)}")
        if not all(index in range(self.num_layers) for index in self.attention_window_layers or ()):
            raise UsageError(f"attention_window_layers {self.attention_window_layers} are not all below num_layers")
        if self.rope_scaling and not self.use_rotary_position_embeddings:
            raise UsageError("rope_scaling needs use_rotary_position_embeddings")
        if self.rope_scaling == "llama3" and self.rope_high_freq_factor <= self.rope_low_freq_factor:
            raise UsageError("rope_high_freq_factor must be above rope_low_freq_factor")
        if not 0 <= (self.embedding_dropout or 0) < 1:
            raise UsageError(f"embedding_dropout must be at least 0 and below 1, not {self.embedding_dropout}")

    @property
    def architecture(self) -> dict[str, Any]:
        """What the weights mean. Two configs compute the same in evaluation exactly when these are equal."""
        names = "num_layers hidden_size num_attention_heads num_key_value_heads kv_channels ffn_hidden_size vocab_size"
        names += (
            " normalization layernorm_epsilon activation add_bias_linear qkv_bias learned_positions rotary_channels"
        )
        names += " untie_embeddings_and_output_weights score_scale rope_scaling"
        names += " max_position_embeddings" * self.learned_positions + " rope_theta" * bool(self.rotary_channels)
        names += " rope_scaling_factor" * bool(self.rope_scaling)
        if self.rope_scaling == "llama3":
            names += " rope_low_freq_factor rope_high_freq_factor rope_original_max_position_embeddings"
        windows = [self.window(index) for index in range(self.num_layers)]
        return {name: getattr(self, name) for name in names.split()} | {"windows": windows if any(windows) else None}

    @property
    def qkv_bias(self) -> bool:
        return self.add_bias_linear if self.add_qkv_bias is None else self.add_qkv_bias

    @property
    def score_scale(self) -> float:
        return self.attention_scale or self.kv_channels**-0.5

    def window(self, layer_index: int) -> int | None:
        is_local = self.attention_window_layers is None or layer_index in self.attention_window_layers
        return self.attention_window if is_local else None

    @property
    def params_dtype(self) -> torch.dtype:
        return torch.float16 if self.fp16 else torch.bfloat16 if self.bf16 else torch.float32

    @property
    def activation(self) -> str:
        """Megatron-DeepSpeed's fused bias-GELU is the tanh form and its unfused one is exact, so that switch counts."""
        if self.swiglu:
            return "swiglu"
        return "gelu_tanh" if self.openai_gelu or (self.bias_gelu_fusion and self.add_bias_linear) else "gelu"

    @property
    def learned_positions(self) -> bool:
        return self.add_position_embedding and not self.use_rotary_position_embeddings

    @property
    def rotary_channels(self) -> int:
        """How many leading channels of each head rotate."""
        return int(self.kv_channels * self.rotary_percent) if self.use_rotary_position_embeddings else 0

    @property
    def chunk_size(self) -> int | None:
        """Tokens in one of FPDT's chunks, over all ranks; None on the other paths."""
        return self.ds_sequence_parallel_fpdt_chunk_size if self.ds_sequence_parallel_fpdt else None

    @property
    def parks_layer_inputs(self) -> bool:
        return self.checkpoint_in_cpu or (self.ds_sequence_parallel_fpdt and self.ds_sequence_parallel_fpdt_offloading)

    def recomputes(self, layer_index: int) -> bool:
        """Whether this layer, counted within its pipeline stage, keeps nothing but its input for backward."""
        is_spared = self.recompute_method == "block" and layer_index >= self.recompute_num_layers
        return self.recompute_granularity == "full" and not is_spared
