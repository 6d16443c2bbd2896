"""What the rotary flags and a new length make of a loaded model. See docs/longer-context.md."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from megatron.config.architecture import SCALING_FIELDS
from megatron.config.flags import FLAGS
from megatron.config.model import ModelConfig
from megatron.config.rules import flag
from megatron.errors import UsageError

_FACTOR, _ORIGINAL = "rope_scaling_factor", "rope_original_max_position_embeddings"
_SCALING_PARAMETERS = tuple(dict.fromkeys(name for names in SCALING_FIELDS.values() for name in names))
# They set the rotary angles, and no weight's shape depends on them.
ROTARY_FIELDS = ("rope_theta", "rope_local_theta", "rope_scaling", *_SCALING_PARAMETERS)


def with_rotary_flags(
    loaded: ModelConfig, typed: Mapping[str, Any], length: int | None
) -> tuple[ModelConfig, list[str]]:
    """The model for sequences of up to `length` tokens, and lines that tell the user what has changed.

    `typed` has the values of the flags that were given, by field. Only those of `ROTARY_FIELDS` are read.
    """
    changes = {name: typed[name] for name in ROTARY_FIELDS if name in typed}
    if not loaded.rotary_channels:
        if changed := [FLAGS[name].spell(value) for name, value in changes.items() if value != getattr(loaded, name)]:
            raise UsageError(f"{' '.join(changed)} needs rotary positions, and the loaded model has none; remove that")
        return loaded, []

    kind = changes.get("rope_scaling", loaded.rope_scaling)
    refuse_unread_flags(changes, kind, has_window=loaded.windows is not None)
    if changes.get("rope_scaling"):
        changes = _derived_parameters(loaded, changes, length) | changes
    if kind != loaded.rope_scaling:
        changes = {name: getattr(ModelConfig, name) for name in _SCALING_PARAMETERS} | changes
    model = replace(loaded, **changes)

    notes = []
    own_length = _own_length(loaded)
    if model.architecture != loaded.architecture:
        notes.append(f"rotary positions change from {_as_flags(loaded)} to {_as_flags(model)}")
    elif length and own_length and length > own_length:
        notes.append(
            f"warning: {length} tokens are more than the model's own {own_length}, and its rotary positions are "
            f"unchanged, so expect a high loss past that; stretch them with --rope-scaling {kind or 'yarn'}, or "
            f"raise --rotary-position-embeddings-theta from {loaded.rope_theta}"
        )
    if length and length > (loaded.max_position_embeddings or 0):
        model = replace(model, max_position_embeddings=length)
    return model, notes


def refuse_unread_flags(given: Collection[str], kind: str | None, *, has_window: bool) -> None:
    """`given` names the fields whose flags were typed, and `kind` is the model's scaling."""
    for name in _SCALING_PARAMETERS:
        readers = [each for each, names in SCALING_FIELDS.items() if name in names]
        if name in given and kind not in readers:
            raise UsageError(
                f"{FLAGS[name].names[0]} is read only by --rope-scaling {' or '.join(readers)}, and this model's "
                f"scaling is {kind or 'none'}; name such a scaling, or remove the flag"
            )
    for name in ("attention_window_layers", "rope_local_theta"):
        if name in given and not has_window:
            raise UsageError(
                f"{flag(name)} needs layers with an --attention-window, and this model has none; remove it"
            )


def _derived_parameters(loaded: ModelConfig, typed: Mapping[str, Any], length: int | None) -> dict[str, Any]:
    """The original length and the factor of a scaling that was typed without them."""
    kind = typed["rope_scaling"]
    unscaled_length = _unscaled_length(loaded)
    original = typed.get(_ORIGINAL, unscaled_length)
    is_long_enough = (length or 0) <= (_own_length(loaded) or length or 0)
    if kind == loaded.rope_scaling and original == unscaled_length and is_long_enough:
        return {}  # the flags repeat what the checkpoint says, as they do when a run resumes

    left_out = [name for name in (_FACTOR, _ORIGINAL) if name in SCALING_FIELDS[kind] and name not in typed]
    if original is None and left_out:
        needed = " and ".join(map(flag, left_out))
        raise UsageError(f"the loaded model does not record its length, so --rope-scaling {kind} needs {needed}")
    derived = {}
    if _ORIGINAL in left_out:
        derived[_ORIGINAL] = original
    if _FACTOR in left_out:
        if length is None or not 0 < original < length:
            raise UsageError(
                f"--rope-scaling {kind} has nothing to stretch: sequences of {length} tokens are not longer than the "
                f"original {original}; make them longer, or give {flag(_FACTOR)}"
            )
        derived[_FACTOR] = length / original
    return derived


def _unscaled_length(model: ModelConfig) -> int | None:
    """The length that the plain angles were trained at. A new scaling replaces the old one, so it starts from here."""
    if model.rope_scaling is None:
        return model.max_position_embeddings
    if _ORIGINAL in SCALING_FIELDS[model.rope_scaling]:
        return model.rope_original_max_position_embeddings
    return round((model.max_position_embeddings or 0) / model.rope_scaling_factor) or None


def _own_length(model: ModelConfig) -> int | None:
    """A config may be given a scaling and keep its old max_position_embeddings, as Qwen's model cards advise."""
    if model.rope_scaling is None or _ORIGINAL not in SCALING_FIELDS[model.rope_scaling]:
        return model.max_position_embeddings
    stretched = round(model.rope_original_max_position_embeddings * model.rope_scaling_factor)
    return max(stretched, model.max_position_embeddings or 0)


def _as_flags(model: ModelConfig) -> str:
    """The bases, the scaling with its factor and original length, and its other parameters that are not defaults."""
    names = ["rope_theta", "rope_local_theta", "rope_scaling"]
    for name in SCALING_FIELDS[model.rope_scaling] if model.rope_scaling else ():
        if name in (_FACTOR, _ORIGINAL) or getattr(model, name) != getattr(ModelConfig, name):
            names.append(name)
    return " ".join(FLAGS[name].spell(getattr(model, name)) for name in names if getattr(model, name) is not None)
