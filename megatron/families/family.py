"""The description of one Hugging Face model family."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from megatron.config import ModelConfig
from megatron.config.architecture import SCALING_FIELDS
from megatron.families.settings import Settings

Fields = dict[str, Any]  # config values by name
ROUTER, EXPERTS, SHARED_GATE = "mlp.router", "mlp.experts", "shared_expert.scale"  # logical modules


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str  # as in config.json
    model_class: str  # transformers' class for the model with a language-model head

    # The config. The fields that every family has are in configs.py.
    renamed: Mapping[str, str]  # transformers' name -> ModelConfig's, for the values that are copied both ways
    harmless: tuple[str, ...] = ()  # settings that need no reading, beside those in metadata.py. Others are refused.
    untrainable: tuple[str, ...] = ()  # settings that act only in training, and that Lockstep lacks unless they are 0
    adopted_code: tuple[str, ...] = ()  # modules that an auto_map may name, since transformers now has their code
    scalings: tuple[str, ...] = tuple(SCALING_FIELDS)  # the rotary scalings that its config can state
    read: Callable[[Settings], Fields]  # the other fields of ModelConfig
    write: Callable[[ModelConfig], Fields]  # the other settings. It need not check them, since exports are read back.
    write_legacy: Callable[[ModelConfig], Fields] = lambda config: {}  # the same settings in transformers 4's keys
    export_notes: Callable[[ModelConfig], list[str]] = lambda config: []

    # The tensors. `modules` maps each logical module to its path in the base model, with `{}` for the layer's index.
    # Modules that share a path are fused: their rows lie end to end, in the order of the table.
    # An expert's module is listed without its index, and its path has a second `{}` for that.
    base_model: str  # the attribute of `model_class` that holds the base model
    head: str = "lm_head"  # the attribute that holds the output layer
    head_in_files: str | None = None  # its name in saved files, if transformers renames it when it loads them
    modules: Mapping[str, str]
    # The paths that differ once transformers has loaded the files. An expert's path without a second `{}` is a
    # parameter that stacks all of a layer's experts along a new first dimension.
    loaded_modules: Mapping[str, str] = field(default_factory=dict)
    interleaved: bool = False  # whether fused modules instead take turns, each with the rows of one attention head
    transposed: bool = False  # whether a layer's matrices are stored as [inputs, outputs]
    buffers: tuple[str, ...] = ()  # endings of the keys of saved tensors that are not weights

    # Whether the model applies its causal mask on top of a 4-D mask from the caller.
    always_causal: bool = False
    # Whether its `generate` drops the cache when a text outgrows LongRoPE's original context. Our loop follows it.
    rereads_for_longrope: bool = False
    # Whether AutoTokenizer, beside this model, ignores a tokenizer's class, given that class's name and the file names.
    overrides_tokenizer: Callable[[str, Collection[str]], bool] = lambda tokenizer_class, files: False

    @property
    def has_experts(self) -> bool:
        return ROUTER in self.modules

    @property
    def as_loaded(self) -> "Family":
        """The family with the paths of a model in memory."""
        return replace(self, modules={**self.modules, **self.loaded_modules})

    @property
    def prefix(self) -> str:
        return f"{self.base_model}."

    @property
    def head_key(self) -> str:
        return f"{self.head}.weight"

    @property
    def saved_head_key(self) -> str:
        return f"{self.head_in_files or self.head}.weight"
