"""Flattens a DeepSpeed JSON to the entries that would have an effect."""

from collections.abc import Iterator, Mapping
from typing import Any

from megatron.config.deepspeed_json.keys import (
    NO_OP_KEYS,
    PARAMS,
    SECTIONS,
    SECTIONS_OF_PARTS,
    SWITCHES,
    ZERO,
    usual_name,
)
from megatron.config.deepspeed_json.values import as_boolean, as_number


def active_entries(document: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, without the no-ops, the sections that are off, and what other entries overrule."""
    entries = dict(_entries(_with_zero_section(document)))
    return {key: value for key, value in entries.items() if not _is_overruled(key, entries)}


def _with_zero_section(document: dict[str, Any]) -> dict[str, Any]:
    """In DeepSpeed's first format, `zero_optimization` is a switch for stage 1, with `allgather_size` beside it."""
    switch = document.get("zero_optimization")
    if not isinstance(switch, bool):
        return document
    section = {"stage": int(switch), "allgather_bucket_size": document.pop("allgather_size", None)}
    return document | {"zero_optimization": section}


def _entries(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The entries that ask for something, by dotted key. A section that is not known comes whole."""
    for name, value in section.items():
        key = prefix + name
        if value in (None, "auto", {}) or usual_name(key) in NO_OP_KEYS:
            continue
        if not isinstance(value, dict):
            yield key, value
        elif key in SECTIONS:
            if _is_off(value):  # only its switch counts, which may contradict a flag
                value = {switch: value[switch] for switch in ("enabled", "device") if switch in value}
            yield from _entries(value, key + ".")
        elif _is_on(key, value):
            yield key, value


def _is_on(key: str, section: Mapping[str, Any]) -> bool:
    """Whether a section whose keys are not in the tables would make DeepSpeed do something."""
    if _is_off(section):
        return False
    if key in SWITCHES:
        return section.get(SWITCHES[key]) not in (None, "auto")
    if key in SECTIONS_OF_PARTS:
        return _any_part_is_on(section)
    return True


def _is_overruled(key: str, entries: Mapping[str, Any]) -> bool:
    """Whether DeepSpeed, given the other entries, takes no notice of this one."""
    if key == PARAMS + "adam_w_mode":
        return str(entries.get("optimizer.type")).lower() == "adamw"
    if key == PARAMS + "lr":
        params = entries["scheduler"].get("params") if isinstance(entries.get("scheduler"), dict) else None
        return isinstance(params, dict) and params.get("warmup_max_lr") not in (None, "auto")
    if key in (ZERO + "offload_param", ZERO + "cpu_offload_param", ZERO + "cpu_offload_params"):
        return as_number(entries.get(ZERO + "stage")) in (0, 1, 2)
    return False


def _is_off(section: Mapping[str, Any]) -> bool:
    return as_boolean(section.get("enabled")) is False or section.get("device") == "none"


def _any_part_is_on(section: Mapping[str, Any]) -> bool:
    parts = [part for part in section.values() if isinstance(part, dict) and not _is_off(part)]
    return any("enabled" in part or _any_part_is_on(part) for part in parts)
