"""SmolLM3: a Llama in which some layers have no rotary, and some may have a window."""

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.families import llama_style, rotary, windows
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    count = settings["num_hidden_layers"]
    rotates = settings["no_rope_layers"]  # despite its name, 1 marks a layer that has rotary
    if len(rotates) < count:
        raise UsageError(f"no_rope_layers has {len(rotates)} entries; give one for each of the {count} layers")
    window = windows.read_layer_types(settings)
    if not settings["use_sliding_window"] and window:
        raise UsageError(
            f"use_sliding_window False with {windows.LOCAL} in layer_types is not supported: "
            "transformers' attention back ends disagree on it; make the two agree"
        )
    unrotated = tuple(index for index in range(count) if not rotates[index])
    fields = llama_style.read(settings) | llama_style.read_biases(settings) | rotary.read(settings)
    return fields | window | {"layers_without_rotary": unrotated or None}


def _write(config: ModelConfig) -> Fields:
    return {
        **llama_style.write_biases(config),
        **rotary.write(config),
        **windows.write_switched_layer_types(config),
        "no_rope_layers": [int(index not in config.unrotated_layers) for index in range(config.num_layers)],
    }


FAMILY = Family(
    model_type="smollm3",
    model_class="SmolLM3ForCausalLM",
    renamed=llama_style.RENAMED,
    harmless=(
        "no_rope_layer_interval",  # transformers expands it into no_rope_layers
        "max_window_layers",  # the published files have Qwen2's key, which this model does not read
    ),
    read=_read,
    write=_write,
    write_legacy=rotary.write_legacy,
    export_notes=rotary.export_notes,
    base_model="model",
    modules=llama_style.MODULES,
    buffers=llama_style.BUFFERS,
)
