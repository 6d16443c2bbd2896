"""Makes AutoTokenizer build the class that `tokenizer_config.json` names, whatever model lies beside it.

It takes any tokenizer beside a Qwen2 model for Qwen2's, and reads one beside a Mistral with its generic class. It does
neither if the file has an `auto_map`. The module named there runs only under `trust_remote_code`, and adds nothing.
"""

import json
from collections.abc import Mapping

_MODULE = "tokenization_named_class"
_GENERIC = ("TokenizersBackend", "PreTrainedTokenizerFast")
_SOURCE = '''"""Keeps AutoTokenizer from choosing a class by the model's type. It needs no trust_remote_code."""

import transformers


class {name}(transformers.{name}):
    pass
'''


def pinned(files: Mapping[str, bytes], model_type: str | None) -> dict[str, bytes]:
    """`files`, with an `auto_map` and its module if a model of this type would change the tokenizer."""
    settings = json.loads(files.get("tokenizer_config.json", b"{}"))
    name = settings.get("tokenizer_class") or ""
    if model_type == "qwen2":
        is_replaced = name.removesuffix("Fast") != "Qwen2Tokenizer"
    else:
        # The generic class gets all its rules from tokenizer.json.
        is_replaced = model_type == "mistral" and name not in _GENERIC and "tokenizer.json" not in files
    if not is_replaced or not name.isidentifier() or "auto_map" in settings:
        return dict(files)
    settings["auto_map"] = {"AutoTokenizer": [f"{_MODULE}.{name}", None]}
    return {
        **files,
        "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
        f"{_MODULE}.py": _SOURCE.format(name=name).encode(),
    }
