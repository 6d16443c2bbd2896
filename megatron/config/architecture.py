"""What a model computes. Fields are named as Megatron-DeepSpeed names its parsed flags."""

from dataclasses import dataclass
from typing import Annotated

from megatron.config.rules import Config, NotNegative, Size, SizeOrUnset, one_of
from megatron.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class ArchitectureConfig(Config):
    """The fields that belong to the weights, and come with a checkpoint.

    A new field's default must be the behaviour without it, since older checkpoints do not record it.
    """

    num_layers: Size
    hidden_size: Size
    num_attention_heads: Size
    num_key_value_heads: SizeOrUnset[int] = 0
    kv_channels: SizeOrUnset[int] = 0
    ffn_hidden_size: SizeOrUnset[int] = 0
    vocab_size: SizeOrUnset[int | None] = None  # the true vocabulary; only GPTModel needs it
    max_position_embeddings: SizeOrUnset[int | None] = None  # only learned positions need it

    normalization: Annotated[str, one_of("layernorm", "rmsnorm")] = "layernorm"
    layernorm_epsilon: NotNegative[float] = 1e-5
    qk_layernorm: bool = False  # a norm over each head of the queries and of the keys, before rotary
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
    rope_scaling: Annotated[str | None, one_of("linear", "llama3")] = None
    rope_scaling_factor: float = 1.0
    rope_low_freq_factor: float = 1.0  # this and the next two are for llama3 scaling
    rope_high_freq_factor: float = 4.0
    rope_original_max_position_embeddings: int = 8192
    embedding_padding_id: int | None = None  # looking this word up gives its row no gradient

    def __post_init__(self) -> None:
        super().__post_init__()
        self._derive_sizes()
        if self.attention_window_layers is not None:
            object.__setattr__(self, "attention_window_layers", tuple(self.attention_window_layers))
        if self.num_attention_heads % self.num_key_value_heads:
            raise UsageError(
                f"--num-attention-heads {self.num_attention_heads} is not a multiple of "
                f"--num-key-value-heads {self.num_key_value_heads}"
            )
        if self.swiglu and self.openai_gelu:
            raise UsageError("--swiglu and --openai-gelu each choose the activation; keep one")
        if self.use_rotary_position_embeddings:
            self._check_rotary()
        self._check_fields_without_flags()

    def _derive_sizes(self) -> None:
        heads = self.num_attention_heads
        if not self.kv_channels and self.hidden_size % heads:
            raise UsageError(
                f"--hidden-size {self.hidden_size} is not a multiple of --num-attention-heads {heads}; "
                "change one, or give the head size with --kv-channels"
            )
        ffn_hidden_size = 4 * self.hidden_size
        if self.swiglu:
            # Three matrices hold as many weights as two wider ones. The width is rounded down to a multiple of 64.
            ffn_hidden_size = (ffn_hidden_size * 2 // 3) // 64 * 64
        derived = {
            "kv_channels": self.hidden_size // heads,
            "num_key_value_heads": heads,
            "ffn_hidden_size": ffn_hidden_size,
        }
        for name, size in derived.items():
            if not getattr(self, name):
                object.__setattr__(self, name, size)
        if not self.ffn_hidden_size:
            raise UsageError(
                f"--swiglu's default width is 0 at --hidden-size {self.hidden_size}; give --ffn-hidden-size"
            )

    def _check_rotary(self) -> None:
        if not self.rope_theta > 0:
            raise UsageError(f"--rotary-position-embeddings-theta must be positive, not {self.rope_theta}")
        if not 0 < self.rotary_percent <= 1 or self.rotary_channels % 2 or not self.rotary_channels:
            raise UsageError(
                f"--rotary-percent {self.rotary_percent} of a head of {self.kv_channels} channels is "
                f"{self.rotary_channels}; rotary needs an even number, from 2 to the head size"
            )

    def _check_fields_without_flags(self) -> None:
        for name in ("attention_scale", "attention_window", "rope_scaling_factor", "rope_low_freq_factor"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise UsageError(f"{name} must be positive, not {value}")
        if not all(index in range(self.num_layers) for index in self.attention_window_layers or ()):
            raise UsageError(f"attention_window_layers {self.attention_window_layers} are not all below num_layers")
        if self.rope_scaling and not self.use_rotary_position_embeddings:
            raise UsageError("rope_scaling needs use_rotary_position_embeddings")
        if self.rope_scaling == "llama3" and self.rope_high_freq_factor <= self.rope_low_freq_factor:
            raise UsageError("rope_high_freq_factor must be above rope_low_freq_factor")

    @property
    def activation(self) -> str:
        """Megatron-DeepSpeed's fused bias-GELU is the tanh form and its unfused one is exact, so that switch counts."""
        if self.swiglu:
            return "swiglu"
        is_fused = self.bias_gelu_fusion and self.add_bias_linear
        return "gelu_tanh" if self.openai_gelu or is_fused else "gelu"

    @property
    def learned_positions(self) -> bool:
        return self.add_position_embedding and not self.use_rotary_position_embeddings

    @property
    def rotary_channels(self) -> int:
        """How many leading channels of each head rotate."""
        return int(self.kv_channels * self.rotary_percent) if self.use_rotary_position_embeddings else 0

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
    def windows(self) -> list[int | None] | None:
        """Each layer's window, or None if no layer has one."""
        windows = [self.window(index) for index in range(self.num_layers)]
        return windows if any(windows) else None

    def _unused_fields(self) -> list[str]:
        """The fields that, given the others, do not change the model's output."""
        unused = ["embedding_padding_id"]  # it changes only a gradient
        if not self.learned_positions:
            unused.append("max_position_embeddings")
        if not self.rotary_channels:
            unused.append("rope_theta")
        if not self.rope_scaling:
            unused.append("rope_scaling_factor")
        if self.rope_scaling != "llama3":
            unused += ["rope_low_freq_factor", "rope_high_freq_factor", "rope_original_max_position_embeddings"]
        return unused


# Different values of these fields can mean one model, so models are compared by the property that each resolves to.
RESOLVED_AS = {
    "swiglu": "activation",
    "openai_gelu": "activation",
    "bias_gelu_fusion": "activation",
    "add_position_embedding": "learned_positions",
    "use_rotary_position_embeddings": "rotary_channels",
    "rotary_percent": "rotary_channels",
    "add_qkv_bias": "qkv_bias",
    "attention_scale": "score_scale",
    "attention_window": "windows",
    "attention_window_layers": "windows",
}
