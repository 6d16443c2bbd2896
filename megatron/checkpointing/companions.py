"""The files that travel with a model's weights: its tokenizer, and transformers' settings for it."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from megatron.run_config import TokenizerConfig

FOLDER = "huggingface"  # where the other formats keep them
CONFIGS = ("config.json", "generation_config.json")
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    *VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
Files = Mapping[str, bytes]


def find(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in (*CONFIGS, *TOKENIZER_FILES) if (folder / name).is_file()}


def write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        folder.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def gather(inherited: Mapping[str, Path], tokenizer: TokenizerConfig | None) -> dict[str, bytes]:
    """A checkpoint's own files, with those of `tokenizer` in place of its tokenizer's."""
    own = _tokenizer_files(tokenizer) if tokenizer else None
    kept = {name: path.read_bytes() for name, path in inherited.items() if own is None or name in CONFIGS}
    return kept | (own or {})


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
    return recorded and replace(recorded, trust_remote_code=False)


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
        return {"tokenizer.model": Path(str(config.tokenizer_model)).read_bytes()}
    if config.tokenizer_type != "HFTokenizer":
        return {}
    from transformers import AutoTokenizer  # slow to import

    tokenizer = AutoTokenizer.from_pretrained(config.tokenizer_model, trust_remote_code=config.trust_remote_code)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {name: path.read_bytes() for name, path in find(Path(folder)).items()}
