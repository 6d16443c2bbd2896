"""The linear layers of a family as peft names them, and the adapter's targets that they are."""

from collections import defaultdict
from collections.abc import Iterable

from megatron.config.lora import ALL_LINEAR, PROJECTIONS, TARGETS, typed_names
from megatron.errors import UsageError
from megatron.families.family import Family


def linear_paths(family: Family) -> dict[str, str]:
    """Each target that is one module in transformers, and that module's path, with `{}` for the layer's index."""
    parts_by_path = defaultdict(list)
    for projection in PROJECTIONS:
        if projection in family.modules:
            parts_by_path[family.prefix + family.modules[projection]].append(projection)
    target_of = {parts: target for target, parts in TARGETS.items()}
    return {target_of[tuple(parts)]: path for path, parts in parts_by_path.items()}


def is_named(path: str, name: str) -> bool:
    """peft's rule for a list of names."""
    return path == name or path.endswith(f".{name}")


def peft_names(family: Family, targets: Iterable[str]) -> list[str]:
    """For each target the last word of its path, or its last two if the one would also name a module that is none."""
    paths = linear_paths(family)
    chosen = {paths[target] for target in targets}
    others = set(paths.values()) - chosen
    names = set()
    for path in chosen:
        *_, block, last = path.split(".")
        names.add(f"{block}.{last}" if any(is_named(other, last) for other in others) else last)
    return sorted(names)


def family_targets(family: Family, words: Iterable[str] | None) -> tuple[str, ...]:
    """The targets to which peft would give an adapter for these names. A target's own name stands for itself."""
    paths = linear_paths(family)
    chosen = set()
    for name in typed_names(words):
        found = [target for target, path in paths.items() if name in (ALL_LINEAR, target) or is_named(path, name)]
        if not found:
            raise UsageError(
                f"--lora-targets names {name}, which {family.model_class} does not have; "
                f"use {ALL_LINEAR}, or some of {', '.join(peft_names(family, paths))}"
            )
        chosen.update(found)
    return tuple(target for target in TARGETS if target in chosen)
