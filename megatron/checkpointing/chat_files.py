"""Makes the files that are saved beside a chat model's weights state its template, and where its replies end."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from megatron.checkpointing.hf_files import Files
from megatron.data.chats import closing_token_id
from megatron.data.tokenizer import MANIFEST
from megatron.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DEFAULT_TEMPLATE = "chat_template.jinja"
_OTHER_TEMPLATES = "additional_chat_templates/"
_PROCESSORS_TEMPLATE = "chat_template.json"  # transformers' processors read it, and its tokenizers do not
_TOKENIZER_CONFIG = "tokenizer_config.json"
_GENERATION_CONFIG = "generation_config.json"


def with_chat_template(files: Files, tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    """`files` for a model that was trained with this tokenizer's template. Those that are right stay byte for byte."""
    result = dict(files)
    templates = _by_name(tokenizer.chat_template)
    if _stored_templates(files) != templates:
        result = _with_templates(files, templates)

    settings = generation_settings(files)
    stored_ids = end_ids(settings)
    missing_ids = [token for token in closing_ids(tokenizer) if token not in stored_ids]
    if missing_ids or _GENERATION_CONFIG not in files:
        settings.pop("_from_model_config", None)  # with it, transformers 4 may prefer the ids in config.json
        ids = [*missing_ids, *stored_ids]
        result[_GENERATION_CONFIG] = _encode(settings | {"eos_token_id": ids or tokenizer.eos_token_id})
    return result


def generation_settings(files: Files) -> dict[str, Any]:
    """The model's generation config. Like transformers, it falls back on the settings in config.json."""
    if _GENERATION_CONFIG in files:
        return _decode(files, _GENERATION_CONFIG)
    from transformers import GenerationConfig  # slow to import

    known = vars(GenerationConfig())
    settings = _decode(files, "config.json")
    return {name: value for name, value in settings.items() if name in known and value is not None}


def end_ids(settings: Mapping[str, Any]) -> list[int]:
    """The tokens at which a generation config stops."""
    ids = settings.get("eos_token_id")
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def closing_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The marker that the template puts after a reply, if it has one."""
    token = closing_token_id(tokenizer)
    return [] if token is None else [token]


def _by_name(template: str | Mapping[str, str] | list[dict[str, str]] | None) -> dict[str, str]:
    """Any of the forms in which transformers holds one template or several."""
    if isinstance(template, str):
        return {"default": template}
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    return dict(template or {})


def _stored_templates(files: Files) -> dict[str, str]:
    """What a tokenizer would load: the Jinja files or, if there are none, the entry of its config."""
    templates = {}
    for path in filter(_is_jinja_file, files):
        name = "default" if path == _DEFAULT_TEMPLATE else PurePosixPath(path).stem
        templates[name] = files[path].decode().replace("\r\n", "\n")  # transformers reads it in text mode
    return templates or _by_name(_decode(files, _TOKENIZER_CONFIG).get("chat_template"))


def _with_templates(files: Files, templates: Mapping[str, str]) -> dict[str, bytes]:
    """The templates as Jinja files, and no trace of those that the files had."""
    result = {path: files[path] for path in files if not _is_jinja_file(path) and path != _PROCESSORS_TEMPLATE}
    settings = _decode(files, _TOKENIZER_CONFIG)
    if settings.pop("chat_template", None) is not None:
        result[_TOKENIZER_CONFIG] = _encode(settings)
    for name, template in templates.items():
        result[_DEFAULT_TEMPLATE if name == "default" else f"{_OTHER_TEMPLATES}{name}.jinja"] = template.encode()
    if MANIFEST in files:
        manifest = _decode(files, MANIFEST)
        result[MANIFEST] = _encode(manifest | {"files": [path for path in manifest["files"] if path in result]})
    return result


def _is_jinja_file(path: str) -> bool:
    return path == _DEFAULT_TEMPLATE or path.startswith(_OTHER_TEMPLATES)


def _decode(files: Files, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise UsageError(f"cannot read the model's {name}: {error}") from error


def _encode(settings: Mapping[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode()
