"""The settings of a mixture of experts. Fields are named as Megatron-DeepSpeed's flags, or else as Megatron-LM's."""

from dataclasses import dataclass, fields
from typing import Annotated

from megatron.config.architecture import ArchitectureConfig
from megatron.config.lora import ALL_LINEAR, typed_names
from megatron.config.rules import Config, NotNegative, Positive, Size, SizeOrUnset, one_of
from megatron.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class RoutingConfig(Config):
    """Settings that a later run may change. The last five make the result depend on the layout, as dropout does."""

    moe_loss_coeff: NotNegative[float] = 0.1
    moe_token_dropping: bool = False  # an expert takes only so many of a rank's tokens as its capacity allows
    moe_train_capacity_factor: Positive[float] = 1.0
    moe_eval_capacity_factor: Positive[float] = 1.0
    moe_min_capacity: NotNegative[int] = 4
    moe_top2_2nd_expert_sampling: bool = False  # with topk 2, the second expert is drawn and not the second best


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(ArchitectureConfig):
    """An architecture in which some layers may have experts in place of their MLP."""

    num_experts: tuple[int, ...] = (1,)  # for every `expert_interval`th layer, or one number for all. 1 is a plain MLP
    expert_interval: Size = 2
    layers_without_experts: tuple[int, ...] | None = None  # counted from 0
    topk: Size = 1
    # Whether a token's experts weigh as their probabilities do, and not as those over their sum. None: if topk is 1.
    moe_router_pre_softmax: bool | None = None
    moe_ffn_hidden_size: SizeOrUnset[int | None] = None  # None: ffn_hidden_size
    moe_shared_expert_intermediate_size: SizeOrUnset[int | None] = None  # the width of an expert that all tokens take
    moe_shared_expert_gate: bool = False  # its output is multiplied by the sigmoid of a learned projection
    mlp_type: Annotated[str, one_of("standard", "residual")] = "standard"  # a learned mix of the experts and an MLP

    def __post_init__(self) -> None:
        counts = (self.num_experts,) if isinstance(self.num_experts, int) else tuple(self.num_experts)
        object.__setattr__(self, "num_experts", counts)
        if self.layers_without_experts is not None:
            object.__setattr__(self, "layers_without_experts", tuple(self.layers_without_experts))
        if not counts or not all(isinstance(count, int) and count > 0 for count in counts):
            raise UsageError(f"--num-experts must be positive whole numbers, not {list(counts)}")
        super().__post_init__()
        if self.has_experts:
            self._check_expert_layers()
            self._check_shared_expert()
            self._check_adapter_targets()

    def _check_expert_layers(self) -> None:
        places = self.num_layers // self.expert_interval
        if len(self.num_experts) not in (1, places):
            raise UsageError(
                f"--num-experts has {len(self.num_experts)} numbers, but --num-layers {self.num_layers} at "
                f"--expert-interval {self.expert_interval} makes {places} expert layers; give one number, or one each"
            )
        if not all(index in range(self.num_layers) for index in self.layers_without_experts or ()):
            raise UsageError(
                f"--layers-without-experts {self.layers_without_experts} are not all below --num-layers "
                f"{self.num_layers}; they count from 0"
            )
        if not self.expert_layers:
            raise UsageError(
                f"--num-experts asks for experts, but none of the {self.num_layers} layers gets any; lower "
                f"--expert-interval {self.expert_interval}, or name fewer --layers-without-experts"
            )
        fewest = min(map(self.experts_in, self.expert_layers))
        if self.topk > fewest:
            raise UsageError(f"--topk {self.topk} is more than a layer's {fewest} experts; lower it")

    def _check_shared_expert(self) -> None:
        if self.moe_shared_expert_gate and self.mlp_type == "residual":
            raise UsageError("--moe-shared-expert-gate and --mlp-type residual each weigh the shared expert; keep one")
        if self.moe_shared_expert_gate and not self.shared_expert_width:
            raise UsageError("--moe-shared-expert-gate needs --moe-shared-expert-intermediate-size")

    def _check_adapter_targets(self) -> None:
        is_named = ALL_LINEAR not in typed_names(self.lora_targets)
        if is_named and self.adapter_targets != super().adapter_targets:
            raise UsageError(
                "--lora-targets names a layer of the MLP, but this model has only routed experts there, and those "
                "take no adapter; name the layers of attention, such as q_proj v_proj"
            )

    @property
    def has_experts(self) -> bool:
        return max(self.num_experts) > 1

    def experts_in(self, layer_index: int) -> int:
        """0 for a layer with a plain MLP."""
        place, remainder = divmod(layer_index + 1, self.expert_interval)
        if not self.has_experts or remainder or layer_index in (self.layers_without_experts or ()):
            return 0
        count = self.num_experts[place - 1 if len(self.num_experts) > 1 else 0]
        return count if count > 1 else 0

    @property
    def expert_layers(self) -> list[int]:
        return [index for index in range(self.num_layers) if self.experts_in(index)]

    @property
    def experts_by_layer(self) -> list[int] | None:
        return [self.experts_in(index) for index in range(self.num_layers)] if self.has_experts else None

    @property
    def renormalizes_experts(self) -> bool:
        return self.topk > 1 if self.moe_router_pre_softmax is None else not self.moe_router_pre_softmax

    @property
    def expert_width(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_hidden_size

    @property
    def shared_expert_width(self) -> int:
        """0 without a shared expert."""
        return self.moe_shared_expert_intermediate_size or (self.ffn_hidden_size if self.mlp_type == "residual" else 0)

    @property
    def adapter_targets(self) -> tuple[str, ...]:
        """A plain MLP and a shared expert take adapters. Routed experts do not."""
        targets = super().adapter_targets
        if not targets or self.shared_expert_width or len(self.expert_layers) < self.num_layers:
            return targets
        return tuple(target for target in targets if not target.startswith("mlp."))

    def _unused_fields(self) -> list[str]:
        if len(self.expert_layers) == self.num_layers:  # the experts' own widths are compared
            return [*super()._unused_fields(), "ffn_hidden_size"]
        if self.has_experts:
            return super()._unused_fields()
        return super()._unused_fields() + [name for name in EXPERT_FIELDS if name != "num_experts"]


CAPACITY_FIELDS = ("moe_train_capacity_factor", "moe_eval_capacity_factor", "moe_min_capacity")
_DENSE_FIELDS = {field.name for field in fields(ArchitectureConfig)}
# All that means nothing to a model without experts.
EXPERT_FIELDS = tuple(
    field.name for field in (*fields(ExpertsConfig), *fields(RoutingConfig)) if field.name not in _DENSE_FIELDS
)
