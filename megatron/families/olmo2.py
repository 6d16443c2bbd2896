"""OLMo 2: every layer attends to the whole sequence."""

from megatron.families import llama_style, olmo_style, rotary
from megatron.families.family import Family

FAMILY = Family(
    model_type="olmo2",
    model_class="Olmo2ForCausalLM",
    renamed=llama_style.RENAMED,
    read=lambda settings: olmo_style.read(settings) | rotary.read(settings),
    write=rotary.write,
    write_legacy=rotary.write_legacy,
    export_notes=rotary.export_notes,
    base_model="model",
    modules=olmo_style.MODULES,
    buffers=llama_style.BUFFERS,
    overrides_tokenizer=llama_style.generic_tokenizer_differs,
)
