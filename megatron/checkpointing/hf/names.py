"""Where transformers keeps each logical tensor."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from megatron.parallel.slices import Slice

HEAD = "lm_head.weight"
_GPT = {
    "word_embeddings": "wte",
    "position_embeddings": "wpe",
    "final_norm": "ln_f",
    "attention_norm": "h.{}.ln_1",
    "mlp_norm": "h.{}.ln_2",
    "mlp.up": "h.{}.mlp.c_fc",
    "mlp.down": "h.{}.mlp.c_proj",
}
_LLAMA = {
    "word_embeddings": "embed_tokens",
    "final_norm": "norm",
    "attention_norm": "layers.{}.input_layernorm",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    **{f"attention.{part}": f"layers.{{}}.self_attn.{part[0]}_proj" for part in ("query", "key", "value", "output")},
    **{f"mlp.{part}": f"layers.{{}}.mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_MODULES = {
    "gpt2": {
        **_GPT,
        **{f"attention.{part}": "h.{}.attn.c_attn" for part in ("query", "key", "value")},
        "attention.output": "h.{}.attn.c_proj",
    },
    "gpt_neo": {
        **_GPT,
        **{f"attention.{part}": f"h.{{}}.attn.attention.{part[0]}_proj" for part in ("query", "key", "value")},
        "attention.output": "h.{}.attn.attention.out_proj",
    },
}
# Masks and tables that older releases saved beside the weights.
BUFFERS = re.compile(r".*\.(attn(\.attention)?\.(bias|masked_bias)|rotary_emb\.inv_freq)")


class Stored(NamedTuple):
    parts: list[Slice]  # their rows end to end
    transposed: bool  # GPT-2's matrices are [inputs, outputs]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])
        return shape[::-1] if self.transposed else shape


def prefix(family: str) -> str:
    return "transformer." if family.startswith("gpt") else "model."


def stored_tensors(family: str, logical: Mapping[str, Slice]) -> dict[str, Stored]:
    """By transformers' key."""
    stored: dict[str, Stored] = {}
    for name, part in logical.items():
        layer, module, kind = part.address
        own = _MODULES.get(family, _LLAMA).get(module)
        key = HEAD if name == "output_layer.weight" else f"{prefix(family)}{str(own).format(layer)}.{kind}"
        transposed = family == "gpt2" and layer is not None and len(part.shape) == 2
        stored.setdefault(key, Stored([], transposed)).parts.append(part)
    return stored
