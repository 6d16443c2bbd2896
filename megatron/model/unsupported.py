"""Megatron-DeepSpeed's arguments for models that are not decoders. Each is accepted where it asks for nothing."""

from typing import Any

from megatron.errors import UsageError

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "model_type": ("encoder_or_decoder",),
    "layer_type": ("encoder",),
    "attention_type": ("self_attn",),
    # Both leave it to the mask that is passed, and no mask is causal.
    "self_attn_mask_type": ("causal", "padding"),
    "attn_mask_type": ("causal", "padding"),
    "drop_path_rate": (0,),
    "num_tokentypes": (0,),
    "post_process": (True,),
}


def refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        neutral = _NEUTRAL.get(name, ())
        # Enumerations go by name, since they may be any package's.
        if value is not None and not (neutral and getattr(value, "name", value) in neutral):
            allowed = f"leave it at {neutral[0]}" if neutral else "leave it out"
            raise UsageError(f"{name} asks for something other than a whole, decoder-only model; {allowed}")
