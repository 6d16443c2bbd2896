"""Makes AutoTokenizer build the class that `tokenizer_config.json` names, whatever model lies beside it.

Beside the models of some families it chooses a class by the model's type, unless that file has an `auto_map`. The
module named there runs only under `trust_remote_code`, and adds nothing.
"""

import json
from collections.abc import Mapping

from megatron.families import FAMILIES

_MODULE = "tokenization_named_class"
_SOURCE = '''"""Keeps AutoTokenizer from choosing a class by the model's type. It needs no trust_remote_code."""

import transformers


class {name}(transformers.{name}):
    pass
'''


def pinned(files: Mapping[str, bytes], model_type: str | None) -> dict[str, bytes]:
    """`files`, with an `auto_map` and its module if a model of this type would change the tokenizer."""
    settings = json.loads(files.get("tokenizer_config.json", b"{}"))
    name = settings.get("tokenizer_class") or ""
    family = FAMILIES.get(model_type or "")
    is_replaced = family is not None and family.overrides_tokenizer(name, files)
    if not is_replaced or not name.isidentifier() or "auto_map" in settings:
        return dict(files)
    settings["auto_map"] = {"AutoTokenizer": [f"{_MODULE}.{name}", None]}
    return {
        **files,
        "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
        f"{_MODULE}.py": _SOURCE.format(name=name).encode(),
    }
