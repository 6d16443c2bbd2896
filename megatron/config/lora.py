"""Which projections get a low-rank adapter, and the names under which users know them.

A target is a module of the logical model. A fused target has one A for all its parts, as the fused layer has in peft.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from megatron.config.rules import flag
from megatron.errors import UsageError

ALL_LINEAR = "all-linear"
# The values of the fields in a model without an adapter.
NO_ADAPTER: Mapping[str, Any] = {"lora_rank": 0, "lora_alpha": None, "lora_targets": None, "lora_dropout": 0.0}
ADAPTER_PROPERTIES = ("lora_rank", "adapter_scale", "adapter_targets")  # by which architectures are compared

_QUERY, _KEY, _VALUE, _OUTPUT = "attention.query", "attention.key", "attention.value", "attention.output"
_GATE, _UP, _DOWN = "mlp.gate", "mlp.up", "mlp.down"
_QUERY_KEY_VALUE, _GATE_UP = "attention.query_key_value", "mlp.gate_up"
PROJECTIONS = (_QUERY, _KEY, _VALUE, _OUTPUT, _GATE, _UP, _DOWN)
# Each target's projections.
TARGETS: Mapping[str, tuple[str, ...]] = {
    **{projection: (projection,) for projection in PROJECTIONS},
    _QUERY_KEY_VALUE: (_QUERY, _KEY, _VALUE),
    _GATE_UP: (_GATE, _UP),
}
# transformers' names. A loaded model's own family decides what they mean for it; see families/adapters.py.
_USUAL_NAMES: Mapping[str, tuple[str, ...]] = {
    "q_proj": (_QUERY,),
    "k_proj": (_KEY,),
    "v_proj": (_VALUE,),
    **dict.fromkeys(("qkv_proj", "c_attn", "query_key_value"), (_QUERY_KEY_VALUE,)),
    **dict.fromkeys(("o_proj", "out_proj", "dense"), (_OUTPUT,)),
    "gate_proj": (_GATE,),
    **dict.fromkeys(("up_proj", "c_fc", "dense_h_to_4h"), (_UP,)),
    "gate_up_proj": (_GATE_UP,),
    **dict.fromkeys(("down_proj", "dense_4h_to_h"), (_DOWN,)),
    "c_proj": (_OUTPUT, _DOWN),
}
# What may stand before a name, and how the targets begin that it leaves.
_BLOCKS = {"": "", "mlp": "mlp", **dict.fromkeys(("self_attn", "attn", "attention", "attn.attention"), "attention")}


def typed_names(words: Iterable[str] | None) -> list[str]:
    """Commas separate names as spaces do."""
    return [ALL_LINEAR] if words is None else " ".join(words).replace(",", " ").split()


def resolve_targets(words: Iterable[str] | None, is_gated: bool) -> tuple[str, ...]:
    """The keys of `TARGETS` that these names stand for, in that table's order."""
    present = [projection for projection in PROJECTIONS if is_gated or projection != _GATE]
    chosen: set[str] = set()
    for name in typed_names(words):
        targets = present if name == ALL_LINEAR else _targets_named(name)
        if not is_gated and any(_GATE in TARGETS[target] for target in targets):
            raise UsageError(f"--lora-targets names {name}, but this model's MLP has no gate; leave it out")
        chosen.update(targets)
    if not chosen:
        raise UsageError(f"--lora-targets names no layer; give some, such as q_proj v_proj, or {ALL_LINEAR}")
    for fused in sorted(chosen.difference(PROJECTIONS)):
        if twice := sorted(chosen.intersection(TARGETS[fused])):
            raise UsageError(f"--lora-targets names {twice[0]} both by itself and as a part of {fused}; keep one")
    return tuple(target for target in TARGETS if target in chosen)


def _targets_named(name: str) -> tuple[str, ...]:
    if name in TARGETS:
        return (name,)
    block, _, last = name.rpartition(".")
    if block in _BLOCKS:
        found = tuple(target for target in _USUAL_NAMES.get(last, ()) if target.startswith(_BLOCKS[block]))
        if found:
            return found
    raise UsageError(
        f"--lora-targets names {name}, which is no linear layer within the transformer's layers; "
        f"use {ALL_LINEAR}, or some of {', '.join(_USUAL_NAMES)}"
    )


def refuse_flags_without_rank(given: Collection[str], rank: int | None) -> None:
    unread = [flag(name) for name in NO_ADAPTER if name in given and name != "lora_rank"]
    if unread and not rank:
        raise UsageError(f"without --lora-rank there is no adapter for {' and '.join(unread)}; add a rank, such as 16")
