"""The Hugging Face files that are saved beside the weights: the tokenizer's files and transformers' configs."""

import json
import re
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron.checkpointing import folders, tokenizer_classes
from megatron.checkpointing.source import Source
from megatron.config.run import TokenizerConfig
from megatron.data.tokenizer import MANIFEST, auto_tokenizer, build_tokenizer
from megatron.errors import UsageError
from megatron.families import FAMILIES
from megatron.families.configs import untrainable_settings
from megatron.families.family import Family

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor

FOLDER = "huggingface"  # where the other formats keep them
CONFIGS = ("config.json", "generation_config.json")
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", MANIFEST)
TOKENIZER_FILES = (
    *VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", "tokenization_*.py"),
)
Files = Mapping[str, bytes]
# The settings in CONFIGS that mean something else under another tokenizer.
_TOKEN_SETTING = re.compile(
    r".*(_token_id|suppress_tokens|_words_ids)|forced_decoder_ids|sequence_bias|tokenizer_class"
)


def find(folder: Path) -> dict[str, Path]:
    """Those of the files that a folder holds, by their paths within it."""
    paths = [path for pattern in (*CONFIGS, *TOKENIZER_FILES) for path in sorted(folder.glob(pattern))]
    if (folder / MANIFEST).is_file():
        listed = read_json(folder / MANIFEST).get("files", [])
        paths += [path for path in sorted(folder.rglob("*")) if path.relative_to(folder).as_posix() in listed]
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}


def write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def has_vocabulary(names: Iterable[str]) -> bool:
    return any(name in VOCABULARIES for name in names)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error


def gather(inherited: Mapping[str, Path], tokenizer: TokenizerConfig | None) -> dict[str, bytes]:
    """A checkpoint's own files, with the files and the special ids of `tokenizer` in place of its tokenizer's."""
    own = _tokenizer_files(tokenizer) if tokenizer else None  # None: the inherited tokenizer stays
    kept = {name: path for name, path in inherited.items() if own is None or name in CONFIGS}
    for path in kept.values():
        folders.refuse_pointer(path)
    files = {name: path.read_bytes() for name, path in kept.items()}
    replaces_tokenizer = own is not None and bool(kept)
    if tokenizer and replaces_tokenizer and not _is_same_tokenizer(tokenizer, stored_tokenizer(None, inherited)):
        ids = special_ids(tokenizer)
        for name, path in kept.items():
            settings = {key: value for key, value in read_json(path).items() if not _TOKEN_SETTING.fullmatch(key)}
            files[name] = json.dumps(settings | ids, indent=2).encode()
    return files | tokenizer_classes.pinned(own or {}, model_type(files))


def model_type(files: Files) -> str | None:
    return json.loads(files["config.json"]).get("model_type") if "config.json" in files else None


def refuse_untrainable(source: Source) -> None:
    path = source.hf_files.get("config.json")
    if path and (settings := untrainable_settings(read_json(path))):
        raise UsageError(
            f"{source.folder} has {' and '.join(settings)}, which is not supported in training; "
            "set it to 0 in the config.json of the transformers model, and load that"
        )


def stored_family(source: Source) -> Family | None:
    """That of the transformers model from which a checkpoint comes, if it comes from one."""
    path = source.hf_files.get("config.json")
    return FAMILIES.get(read_json(path).get("model_type", "")) if path else None


def for_run(start: Source | None, tokenizer: TokenizerConfig | None) -> dict[str, bytes]:
    """What the checkpoints of a run carry, given the one that it started from."""
    if start is None:
        return gather({}, tokenizer)
    keeps_tokenizer = start.tokenizer == tokenizer and bool(start.hf_files)
    return gather(start.hf_files, None if keeps_tokenizer else tokenizer)


def special_ids(config: TokenizerConfig) -> dict[str, int | None]:
    """The ids of the special tokens, under transformers' names. The end of text is training's end of document."""
    eod = build_tokenizer(config).eod
    bos, pad = None, None
    if config.tokenizer_type == "GPT2BPETokenizer":
        bos = eod
    elif config.tokenizer_type == "HFTokenizer":
        tokenizer = auto_tokenizer(config)
        bos, pad = tokenizer.bos_token_id, tokenizer.pad_token_id
    elif "SentencePiece" in config.tokenizer_type:
        model = _sentencepiece(config)
        bos, pad = (token if token >= 0 else None for token in (model.bos_id(), model.pad_id()))
    return {"bos_token_id": bos, "eos_token_id": eod, "pad_token_id": pad}


def stored_special_ids(source: Source) -> dict[str, int | None]:
    """The special ids of a checkpoint's tokenizer. If that has code of its own, the code does not run."""
    if MANIFEST in source.hf_files:
        return dict(read_json(source.hf_files[MANIFEST])["special_ids"])
    return special_ids(source.tokenizer) if source.tokenizer else {}


def padding_id(start: Source, tokenizer: TokenizerConfig) -> int | None:
    """The word whose row gets no gradient from a lookup. It goes with the tokenizer, as the ids in the configs do."""
    inherited = start.config.embedding_padding_id
    if inherited is None or tokenizer == start.tokenizer or tokenizer.tokenizer_type == "NullTokenizer":
        return inherited
    return inherited if _is_same_tokenizer(tokenizer, start.tokenizer) else special_ids(tokenizer)["pad_token_id"]


def _is_same_tokenizer(new: TokenizerConfig, old: TokenizerConfig | None) -> bool:
    """A copy of the checkpoint's tokenizer, even with more words, keeps the configs, which may list a second end id."""
    if old and new.tokenizer_type == "HFTokenizer":
        if replace(new, trust_remote_code=False) == old:
            return True
        with suppress(Exception):  # the old files need not load, since they are being replaced
            ours, theirs = auto_tokenizer(new), auto_tokenizer(old)
            keeps_ids = theirs.get_vocab().items() <= ours.get_vocab().items()
            return keeps_ids and ours.special_tokens_map == theirs.special_tokens_map
    return False


def stored_tokenizer(recorded: TokenizerConfig | None, files: Mapping[str, Path]) -> TokenizerConfig | None:
    """The tokenizer that reads a checkpoint's own files, since those that it was trained with may have moved."""
    kind = recorded.tokenizer_type if recorded else "HFTokenizer"
    if recorded and kind == "GPT2BPETokenizer" and {"vocab.json", "merges.txt"} <= set(files):
        return replace(recorded, vocab_file=str(files["vocab.json"]), merge_file=str(files["merges.txt"]))
    if recorded and "SentencePiece" in kind and "tokenizer.model" in files:
        return replace(recorded, tokenizer_model=str(files["tokenizer.model"]))
    vocabularies = [path for name, path in files.items() if name in VOCABULARIES]
    if kind == "HFTokenizer" and vocabularies:
        return TokenizerConfig(tokenizer_type=kind, tokenizer_model=str(vocabularies[0].parent))
    # Only the user may allow a repository's code to run, never a checkpoint.
    return replace(recorded, trust_remote_code=False) if recorded else None


def _tokenizer_files(config: TokenizerConfig) -> dict[str, bytes] | None:
    """None for NullTokenizer, whose ids some other tokenizer made."""
    if config.tokenizer_type == "NullTokenizer":
        return None
    if config.tokenizer_type == "GPT2BPETokenizer":
        return {
            "vocab.json": Path(str(config.vocab_file)).read_bytes(),
            "merges.txt": Path(str(config.merge_file)).read_bytes(),
            "tokenizer_config.json": json.dumps({"tokenizer_class": "GPT2Tokenizer"}).encode(),
        }
    if "SentencePiece" in config.tokenizer_type:
        return {
            "tokenizer.model": Path(str(config.tokenizer_model)).read_bytes(),
            "tokenizer_config.json": json.dumps(_sentencepiece_settings(config), indent=2).encode(),
        }
    if config.tokenizer_type != "HFTokenizer":
        return {}
    return _saved_by_transformers(config)


def _saved_by_transformers(config: TokenizerConfig) -> dict[str, bytes]:
    """All that the tokenizer saves, its own code included, and a manifest if `find` would not know it otherwise."""
    tokenizer = auto_tokenizer(config)
    has_own_code = not type(tokenizer).__module__.startswith("transformers.")
    if not has_own_code:
        tokenizer.init_kwargs.pop("auto_map", None)  # it names code that is not saved
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer.save_pretrained(folder)
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        has_usual_names = set(files) == set(find(folder)) and has_vocabulary(files)
    if has_own_code or not has_usual_names:
        manifest = {"files": list(files), "special_ids": special_ids(config), "has_own_code": has_own_code}
        files[MANIFEST] = json.dumps(manifest, indent=2).encode()
    return files


def _sentencepiece_settings(config: TokenizerConfig) -> dict[str, Any]:
    """Without these, transformers reads the model as its family's tokenizer, which gives other ids."""
    model, ours = _sentencepiece(config), build_tokenizer(config)
    added = {token: ours.detokenize([token]) for token in range(len(model), ours.vocab_size)}
    ids = special_ids(config) | {"unk_token_id": model.unk_id()}
    named = {name.removesuffix("_id"): token for name, token in ids.items() if token is not None}
    return {
        "tokenizer_class": "TokenizersBackend",
        "added_tokens_decoder": {token: {"content": text, "special": True} for token, text in added.items()},
        **{name: added.get(token) or model.id_to_piece(token) for name, token in named.items()},
    }


def _sentencepiece(config: TokenizerConfig) -> "SentencePieceProcessor":
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_file=config.tokenizer_model)
