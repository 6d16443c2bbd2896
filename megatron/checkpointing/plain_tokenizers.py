"""The tokenizers that have no files, written so that transformers loads them and gives the same ids."""

import json
from typing import TYPE_CHECKING, Any

from megatron.config.run import TokenizerConfig
from megatron.data.tokenizer import build_tokenizer

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def tokenizer_files(config: TokenizerConfig | None) -> dict[str, bytes]:
    """Empty for a tokenizer that has files of its own."""
    if config is None or config.tokenizer_type not in ("ByteTokenizer", "NullTokenizer"):
        return {}
    ours = build_tokenizer(config)
    end = ours.detokenize([ours.eod])
    # This name of the class means the same to transformers 4 and 5.
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}
    settings |= {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
    if config.tokenizer_type == "ByteTokenizer":
        backend = _bytes(end)
    else:
        backend = _numbers(ours.vocab_size)
        settings["split_special_tokens"] = True  # or the end's number would be found within longer ones
    return {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json.dumps(settings).encode()}


def _bytes(end: str) -> "Tokenizer":
    """Byte-level BPE without a merge. Its alphabet keeps printable bytes, and spells the others from U+0100 on."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([end])
    return backend


def _numbers(count: int) -> "Tokenizer":
    from tokenizers import Tokenizer, models, pre_tokenizers

    backend = Tokenizer(models.WordLevel({str(number): number for number in range(count)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return backend
