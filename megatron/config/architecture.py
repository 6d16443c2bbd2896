"""What a model computes. Fields are named as Megatron-DeepSpeed names its parsed flags."""

from dataclasses import dataclass
from typing import Annotated

from megatron.config.lora import resolve_targets
from megatron.config.rules import Config, NotNegative, Positive, Size, SizeOrUnset, flag, one_of
from megatron.errors import UsageError

_FROM_A_SHORTER_MODEL = ("rope_scaling_factor", "rope_original_max_position_embeddings")
# Each way to scale rotary positions, and the fields that it reads.
SCALING_FIELDS = {
    "linear": ("rope_scaling_factor",),
    "llama3": (*_FROM_A_SHORTER_MODEL, "rope_low_freq_factor", "rope_high_freq_factor"),
    "yarn": (*_FROM_A_SHORTER_MODEL, "rope_attention_factor", "rope_beta_fast", "rope_beta_slow", "rope_truncate"),
    "longrope": (*_FROM_A_SHORTER_MODEL, "rope_attention_factor", "rope_short_factors", "rope_long_factors"),
}
_LISTS = ("attention_window_layers", "layers_without_rotary", "rope_short_factors", "rope_long_factors", "lora_targets")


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
    apply_layernorm_1p: bool = False  # every norm multiplies by 1 + weight, and its weight starts at zero
    norm_placement: Annotated[str, one_of("before", "after", "both")] = "before"  # on each branch's input or output
    qk_layernorm: bool = False  # a norm over each head of the queries and of the keys, before rotary
    qk_layernorm_all_heads: bool = False  # the same, over all of a token's heads together
    parallel_residual: bool = False  # the MLP reads the layer's input, as attention does
    swiglu: bool = False
    geglu: bool = False
    openai_gelu: bool = False
    bias_gelu_fusion: bool = True
    add_bias_linear: bool = True
    add_qkv_bias: bool | None = None  # None: as add_bias_linear
    untie_embeddings_and_output_weights: bool = False
    embedding_scale: Positive[float] = 1.0
    embedding_padding_id: int | None = None  # looking this word up gives its row no gradient. It has no flag

    attention_scale: Positive[float | None] = None  # None: 1 / sqrt(head size)
    attention_window: Positive[int | None] = None  # a token sees this many, itself included
    attention_window_layers: tuple[int, ...] | None = None  # counted from 0; None: all

    add_position_embedding: bool = True
    use_rotary_position_embeddings: bool = False
    rotary_percent: float = 1.0
    layers_without_rotary: tuple[int, ...] | None = None  # counted from 0
    rope_theta: float = 10000.0
    rope_local_theta: Positive[float | None] = None  # if set, the layers with a window take this base, and no scaling
    rope_scaling: Annotated[str | None, one_of(*SCALING_FIELDS)] = None
    rope_scaling_factor: Positive[float] = 1.0
    rope_original_max_position_embeddings: Positive[int] = 8192
    rope_low_freq_factor: Positive[float] = 1.0
    rope_high_freq_factor: float = 4.0
    rope_attention_factor: Positive[float | None] = None  # multiplies cos and sin. None: derived from the factor
    rope_beta_fast: Positive[float] = 32.0
    rope_beta_slow: Positive[float] = 1.0
    rope_truncate: bool = True
    rope_short_factors: tuple[float, ...] | None = None  # each divides one frequency, up to the original length
    rope_long_factors: tuple[float, ...] | None = None  # and beyond it

    lora_rank: SizeOrUnset[int] = 0  # if set, the targets get low-rank adapters, and all other weights are frozen
    lora_alpha: Positive[float | None] = None  # an adapter's output is multiplied by alpha / rank. None: the rank
    lora_targets: tuple[str, ...] | None = None  # see config/lora.py. None: every linear layer but the output layer

    def __post_init__(self) -> None:
        super().__post_init__()
        self._derive_sizes()
        if isinstance(self.lora_targets, str):
            object.__setattr__(self, "lora_targets", (self.lora_targets,))
        for name in _LISTS:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(getattr(self, name)))
        if self.num_attention_heads % self.num_key_value_heads:
            raise UsageError(
                f"--num-attention-heads {self.num_attention_heads} is not a multiple of "
                f"--num-key-value-heads {self.num_key_value_heads}"
            )
        if self.swiglu and self.openai_gelu:
            raise UsageError("--swiglu and --openai-gelu each choose the activation; keep one")
        if self.swiglu and self.geglu:
            raise UsageError("--swiglu and --geglu each choose the activation; keep one")
        for name in ("attention_window_layers", "layers_without_rotary"):
            if not all(index in range(self.num_layers) for index in getattr(self, name) or ()):
                raise UsageError(
                    f"{name} {getattr(self, name)} are not all below num_layers, {self.num_layers}; they count from 0"
                )
        resolve_targets(self.lora_targets, self.is_gated)
        if self.use_rotary_position_embeddings:
            self._check_rotary()
            self._check_scaling()
        else:
            for name in ("rope_scaling", "rope_local_theta", "layers_without_rotary"):
                if getattr(self, name):
                    raise UsageError(f"{name} needs use_rotary_position_embeddings")

    def _derive_sizes(self) -> None:
        heads = self.num_attention_heads
        if not self.kv_channels and self.hidden_size % heads:
            raise UsageError(
                f"--hidden-size {self.hidden_size} is not a multiple of --num-attention-heads {heads}; "
                "change one, or give the head size with --kv-channels"
            )
        ffn_hidden_size = 4 * self.hidden_size
        if self.is_gated:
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
                f"a gated MLP's default width is 0 at --hidden-size {self.hidden_size}; give --ffn-hidden-size"
            )

    def _check_rotary(self) -> None:
        if not self.rope_theta > 0:
            raise UsageError(f"--rotary-position-embeddings-theta must be positive, not {self.rope_theta}")
        if not 0 < self.rotary_percent <= 1 or self.rotary_channels % 2 or not self.rotary_channels:
            raise UsageError(
                f"--rotary-percent {self.rotary_percent} of a head of {self.kv_channels} channels is "
                f"{self.rotary_channels}; rotary needs an even number, from 2 to the head size"
            )

    def _check_scaling(self) -> None:
        if self.rope_scaling == "llama3" and self.rope_high_freq_factor <= self.rope_low_freq_factor:
            raise UsageError("--rope-high-freq-factor must be above --rope-low-freq-factor")
        if self.rope_scaling == "yarn" and self.rope_beta_fast < self.rope_beta_slow:
            raise UsageError("--rope-beta-fast must be at least --rope-beta-slow")
        if self.rope_scaling == "longrope":
            for name in ("rope_short_factors", "rope_long_factors"):
                factors = getattr(self, name) or ()
                if len(factors) != self.rotary_channels // 2 or not all(factor > 0 for factor in factors):
                    raise UsageError(
                        f"LongRoPE needs {flag(name)} with {self.rotary_channels // 2} positive numbers, one for each "
                        f"pair of rotating channels, not {list(factors)}"
                    )

    @property
    def is_gated(self) -> bool:
        return self.swiglu or self.geglu

    @property
    def activation(self) -> str:
        """Megatron-DeepSpeed's fused bias-GELU is the tanh form and its unfused one is exact, so that switch counts."""
        if self.swiglu:
            return "swiglu"
        name = "geglu" if self.geglu else "gelu"
        is_fused = self.bias_gelu_fusion and self.add_bias_linear
        return f"{name}_tanh" if self.openai_gelu or is_fused else name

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

    @property
    def unrotated_layers(self) -> list[int]:
        return sorted(set(self.layers_without_rotary or ()))

    @property
    def local_rotary_base(self) -> float | None:
        """The base in the layers with a window, or None if they turn as the other layers do."""
        is_same = self.rope_local_theta == self.rope_theta and not self.rope_scaling
        return None if self.rope_local_theta is None or is_same or not self.windows else self.rope_local_theta

    @property
    def adapter_targets(self) -> tuple[str, ...]:
        return resolve_targets(self.lora_targets, self.is_gated) if self.lora_rank else ()

    @property
    def adapter_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_rank and self.lora_alpha else 1.0

    def _unused_fields(self) -> list[str]:
        """The fields that, given the others, do not change the model's output."""
        unused = ["embedding_padding_id"]  # it changes only a gradient
        if not self.learned_positions:
            unused.append("max_position_embeddings")
        if not self.rotary_channels:
            unused.append("rope_theta")
        if self.qk_layernorm_all_heads:
            unused.append("qk_layernorm")
        read = SCALING_FIELDS[self.rope_scaling] if self.rope_scaling else ()
        return unused + [name for names in SCALING_FIELDS.values() for name in names if name not in read]


# Different values of these fields can mean one model, so models are compared by the property that each resolves to.
RESOLVED_AS = {
    "swiglu": "activation",
    "geglu": "activation",
    "openai_gelu": "activation",
    "bias_gelu_fusion": "activation",
    "add_position_embedding": "learned_positions",
    "use_rotary_position_embeddings": "rotary_channels",
    "rotary_percent": "rotary_channels",
    "layers_without_rotary": "unrotated_layers",
    "rope_local_theta": "local_rotary_base",
    "add_qkv_bias": "qkv_bias",
    "attention_scale": "score_scale",
    "attention_window": "windows",
    "attention_window_layers": "windows",
    "lora_alpha": "adapter_scale",
    "lora_targets": "adapter_targets",
    "num_experts": "experts_by_layer",
    "expert_interval": "experts_by_layer",
    "layers_without_experts": "experts_by_layer",
    "moe_router_pre_softmax": "renormalizes_experts",
    "moe_ffn_hidden_size": "expert_width",
    "moe_shared_expert_intermediate_size": "shared_expert_width",
}
