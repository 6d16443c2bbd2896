"""The linear layers of a family as peft names them, and the adapter's targets that they are."""

from collections import defaultdict
from collections.abc import Iterable

from megatron.config import ModelConfig
from megatron.config.lora import ALL_LINEAR, PROJECTIONS, TARGETS, typed_names
from megatron.errors import UsageError
from megatron.families.family import EXPERTS, ROUTER, SHARED_GATE, Family


def linear_paths(family: Family) -> dict[str, str]:
    """Each target that is one module in transformers, and that module's path, with `{}` for the layer's index."""
    parts_by_path = defaultdict(list)
    for projection in PROJECTIONS:
        if projection in family.modules:
            parts_by_path[family.prefix + family.modules[projection]].append(projection)
    target_of = {parts: target for target, parts in TARGETS.items()}
    return {target_of[tuple(parts)]: path for path, parts in parts_by_path.items()}


def adapted_modules(family: Family, config: ModelConfig, target: str) -> dict[str, str]:
    """The paths of a target's modules, by what stands before the target in their logical names.

    In an expert layer, the targets of the MLP are the shared expert's modules, if there is one.
    """
    pattern, modules = linear_paths(family)[target], {}
    for layer in range(config.num_layers):
        if not (target.startswith("mlp.") and config.experts_in(layer)):
            modules[f"layers.{layer}"] = pattern.format(layer)
        elif config.shared_expert_width:
            shared = family.modules[f"shared_expert.{target}"]
            modules[f"layers.{layer}.shared_expert"] = family.prefix + shared.format(layer)
    return modules


def routing_paths(family: Family, config: ModelConfig) -> list[str]:
    """The modules that take no adapter here but may in peft: routers, routed experts and a shared expert's gate."""
    patterns = dict.fromkeys(
        path
        for form in (family, family.as_loaded)
        for name, path in form.modules.items()
        if name.startswith((ROUTER, EXPERTS, SHARED_GATE))
    )
    return [family.prefix + pattern.format(layer, 0) for layer in config.expert_layers for pattern in patterns]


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


def target_modules(family: Family, config: ModelConfig) -> list[str]:
    """Names by which peft adapts what this model does. To peft, the bare names of an MLP mean routed experts too."""
    in_mlp = [target for target in config.adapter_targets if config.has_experts and target.startswith("mlp.")]
    paths = (path for target in in_mlp for path in adapted_modules(family, config, target).values())
    others = [target for target in config.adapter_targets if target not in in_mlp]
    return peft_names(family, others) + sorted({".".join(path.split(".")[-2:]) for path in paths})


def family_targets(family: Family, config: ModelConfig) -> tuple[str, ...]:
    """The targets to which peft would give an adapter for the config's names. A target's own name stands for itself."""
    paths = {target: path for target, path in linear_paths(family).items() if adapted_modules(family, config, target)}
    chosen = set()
    for name in typed_names(config.lora_targets):
        found = [target for target, path in paths.items() if name in (ALL_LINEAR, target) or is_named(path, name)]
        if not found:
            raise UsageError(
                f"--lora-targets names {name}, which {family.model_class} does not have; "
                f"use {ALL_LINEAR}, or some of {', '.join(peft_names(family, paths))}"
            )
        chosen.update(found)
    return tuple(target for target in TARGETS if target in chosen)
