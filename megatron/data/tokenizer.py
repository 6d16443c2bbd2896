"""Text to token ids and back. Text that spells a control token, such as `</s>`, is ordinary text by default."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from megatron.errors import UsageError

if TYPE_CHECKING:  # Slow imports, which most tokenizers can do without.
    import tokenizers
    from sentencepiece import SentencePieceProcessor
    from transformers import PreTrainedTokenizerBase

    from megatron.config.run import TokenizerConfig

# Lies beside a stored tokenizer that has code of its own, or files with unusual names.
MANIFEST = "tokenizer_manifest.json"


class Tokenizer(Protocol):
    vocab_size: int  # without padding
    eod: int
    markers: Mapping[str, int]  # the special tokens: their spellings and ids
    parses_markers: bool = False  # whether text that spells one becomes that token

    def tokenize(self, text: str) -> list[int]: ...

    def detokenize(self, ids: Iterable[int]) -> str: ...


def _option(config: TokenizerConfig, name: str) -> Any:
    value = getattr(config, name)
    if value is None:
        raise UsageError(f"--tokenizer-type {config.tokenizer_type} needs --{name.replace('_', '-')}")
    return value


def _file(config: TokenizerConfig, name: str) -> str:
    path = _option(config, name)
    if not Path(path).is_file():
        raise UsageError(f"--{name.replace('_', '-')} {path} is not a file")
    return str(path)


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, and one more id to end a document."""

    def __init__(self, config: TokenizerConfig) -> None:
        self.eod = 256
        self.vocab_size = 257
        self.markers = {"<|endoftext|>": self.eod}

    def tokenize(self, text: str) -> list[int]:
        return list(text.encode())

    def detokenize(self, ids: Iterable[int]) -> str:
        pieces = (b"<|endoftext|>" if token == self.eod else bytes([token]) for token in map(int, ids))
        return b"".join(pieces).decode(errors="replace")


class NullTokenizer(Tokenizer):
    """For text that is already token ids, separated by spaces."""

    def __init__(self, config: TokenizerConfig) -> None:
        self.eod = _option(config, "vocab_size")
        if self.eod < 1:
            raise UsageError(f"--vocab-size {self.eod} must be at least 1")
        self.vocab_size = self.eod + 1
        self.markers = {}

    def tokenize(self, text: str) -> list[int]:
        words = text.split()
        for word in words:
            if not word.isdecimal():
                raise UsageError(
                    f"NullTokenizer reads token ids, and {word[:40]!r} is not one; choose another --tokenizer-type"
                )
        ids = list(map(int, words))
        if ids and max(ids) > self.eod:
            raise UsageError(f"token id {max(ids)} does not fit --vocab-size {self.eod}; use at least {max(ids) + 1}")
        return ids

    def detokenize(self, ids: Iterable[int]) -> str:
        return " ".join(str(int(token)) for token in ids)


class GPT2BPETokenizer(Tokenizer):
    """GPT-2's byte-level BPE, from a vocabulary file and a merge file."""

    def __init__(self, config: TokenizerConfig) -> None:
        import tokenizers

        vocab, merges = _file(config, "vocab_file"), _file(config, "merge_file")
        try:
            self._bpe = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(vocab, merges))
        except Exception as error:  # The library raises nothing narrower.
            raise UsageError(
                f"--vocab-file {vocab} and --merge-file {merges} are not a vocab.json and its merges.txt: {error}"
            ) from error
        self._bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        self._bpe.decoder = tokenizers.decoders.ByteLevel()
        eod = self._bpe.token_to_id("<|endoftext|>")
        if eod is None:
            raise UsageError(f"--vocab-file {vocab} has no <|endoftext|> to end documents with; add it as the last id")
        self.eod = eod
        self.vocab_size = self._bpe.get_vocab_size()
        self.markers = {"<|endoftext|>": eod}

    def tokenize(self, text: str) -> list[int]:
        return self._bpe.encode(text).ids

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._bpe.decode(list(map(int, ids)))


def _sentencepiece_model(config: TokenizerConfig) -> SentencePieceProcessor:
    import sentencepiece

    path = _file(config, "tokenizer_model")
    try:
        return sentencepiece.SentencePieceProcessor(model_file=path)
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"--tokenizer-model {path} is not a SentencePiece model; "
            "for a Hugging Face tokenizer, give its folder and --tokenizer-type HFTokenizer"
        ) from error


class GPTSentencePieceTokenizer(Tokenizer):
    """A SentencePiece model as it is. Its end-of-sentence piece ends a document."""

    def __init__(self, config: TokenizerConfig) -> None:
        self._model = _sentencepiece_model(config)
        self.vocab_size = len(self._model)
        self.eod = self._model.eos_id()
        controls = filter(self._model.is_control, range(self.vocab_size))
        self.markers = {self._model.id_to_piece(token): token for token in controls}
        if self.eod < 0:
            raise UsageError(
                f"--tokenizer-model {config.tokenizer_model} has no end-of-sentence piece to end documents with; "
                "--tokenizer-type SentencePieceTokenizer adds one"
            )

    def tokenize(self, text: str) -> list[int]:
        return self._model.encode(text)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._model.decode(list(map(int, ids)))


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model, followed by those of Megatron's control tokens that it lacks."""

    def __init__(self, config: TokenizerConfig) -> None:
        self._model = model = _sentencepiece_model(config)
        own = {"<PAD>": model.pad_id(), "<BOS>": model.bos_id(), "<EOS>": model.eos_id()}
        controls = ["<CLS>", "<SEP>", "<EOD>", "<MASK>"]
        controls += [name if token < 0 else model.id_to_piece(token) for name, token in own.items()]
        controls += [f"<extra_id_{number}>" for number in range(config.vocab_extra_ids)]
        vocab = {model.id_to_piece(token): token for token in range(len(model))}
        for name in controls:
            vocab.setdefault(name, len(vocab))
        self._controls = {vocab[name]: name for name in controls}
        self.vocab_size = len(vocab)
        self.eod = vocab["<EOD>"]
        self.markers = {name: token for token, name in self._controls.items()}

    def tokenize(self, text: str) -> list[int]:
        ids: list[int] = []
        for token in self._model.encode(text):
            # A model that has a control token as a user-defined piece finds it in text.
            ids += self._model.piece_to_id(list(self._controls[token])) if token in self._controls else [token]
        return ids

    def detokenize(self, ids: Iterable[int]) -> str:
        runs = groupby(map(int, ids), key=self._controls.__contains__)
        return " ".join(
            " ".join(self._controls[token] for token in run) if is_control else self._model.decode(list(run))
            for is_control, run in runs
        )


class HFTokenizer(Tokenizer):
    """Any tokenizer that transformers loads. It adds what it always adds, such as Llama's `<s>`."""

    def __init__(self, config: TokenizerConfig, parses_markers: bool = False) -> None:
        self._tokenizer = tokenizer = auto_tokenizer(config, split_special_tokens=not parses_markers)
        self.parses_markers = parses_markers
        if tokenizer.is_fast and not parses_markers:
            keep_controls_from_unigram(tokenizer.backend_tokenizer, tokenizer.all_special_tokens)
        added = tokenizer.added_tokens_decoder
        self.markers = {token.content: number for number, token in added.items() if token.special}
        self.eod = tokenizer.eos_token_id
        # Scripts mark the labels that they do not train on with it. The loss skips -100, which needs no new word.
        self.pad = -100 if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        # `tokenizer.vocab_size` leaves out added tokens, which include Llama 3's end of text.
        self.vocab_size = max(tokenizer.get_vocab().values()) + 1

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, verbose=False)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(list(map(int, ids)), clean_up_tokenization_spaces=False)


def auto_tokenizer(config: TokenizerConfig, **settings: Any) -> PreTrainedTokenizerBase:
    """transformers' tokenizer, with an end of text added if it has none."""
    source = _option(config, "tokenizer_model")
    from transformers import AutoTokenizer  # slow to import

    try:
        if not config.trust_remote_code and _needs_own_code(source):
            raise ValueError("its tokenizer comes with code of its own; read that, then add --trust-remote-code")
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=config.trust_remote_code, **settings)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"--tokenizer-model {source} is not a folder or hub name that transformers can load: {error}"
        ) from error
    if tokenizer.eos_token is None:
        # Megatron-DeepSpeed adds a padding token first, which decides the id of the other.
        tokenizer.add_special_tokens({"pad_token": tokenizer.pad_token or "[PAD]"})
        tokenizer.add_special_tokens({"eos_token": "</s>"})
    return tokenizer


def _needs_own_code(source: str) -> bool:
    """Without leave to run that code, transformers may silently build one of its own classes, with other ids."""
    import transformers
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    manifest = Path(source) / MANIFEST
    if manifest.is_file():
        return bool(json.loads(manifest.read_bytes()).get("has_own_code"))
    settings = get_tokenizer_config(source)
    modules = settings.get("auto_map") or {}
    names_a_module = isinstance(modules, list) or "AutoTokenizer" in modules
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    return names_a_module and not hasattr(transformers, name)


class _ParsingMarkers(Tokenizer):
    """Another tokenizer, for which text that spells a special token is that token."""

    parses_markers = True

    def __init__(self, plain: Tokenizer) -> None:
        self._plain, self._pattern = plain, marker_pattern(plain)
        self.vocab_size, self.eod, self.markers = plain.vocab_size, plain.eod, plain.markers

    def tokenize(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in filter(None, self._pattern.split(text)):
            ids += [self.markers[piece]] if piece in self.markers else self._plain.tokenize(piece)
        return ids

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._plain.detokenize(ids)


def added_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before every text, such as Llama's `<s>`, and what it puts after."""
    added, sample = tokenizer.tokenize(""), tokenizer.tokenize("0")
    before = max(count for count in range(len(added) + 1) if added[:count] == sample[:count])
    return added[:before], added[before:]


def marker_pattern(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Matches the spelling of any special token, the longest first."""
    spellings = sorted(tokenizer.markers, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, spellings))})" if spellings else r"(?!)")


def keep_controls_from_unigram(backend: tokenizers.Tokenizer, controls: list[str]) -> None:
    """A Unigram model holds control tokens as pieces and finds them in text, unless their spelling is cut in two."""
    from tokenizers import Regex, models, pre_tokenizers

    if isinstance(backend.model, models.Unigram):
        starts = "|".join(f"{re.escape(control[0])}(?={re.escape(control[1:])})" for control in controls)
        cut = pre_tokenizers.Split(Regex(starts), "merged_with_previous")
        backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in (backend.pre_tokenizer, cut) if step])


TOKENIZERS: dict[str, Callable[[TokenizerConfig], Tokenizer]] = {
    "GPT2BPETokenizer": GPT2BPETokenizer,
    "SentencePieceTokenizer": SentencePieceTokenizer,
    "GPTSentencePieceTokenizer": GPTSentencePieceTokenizer,
    "HFTokenizer": HFTokenizer,
    "NullTokenizer": NullTokenizer,
    "ByteTokenizer": ByteTokenizer,
}


def build_tokenizer(config: TokenizerConfig, parse_special_tokens: bool = False) -> Tokenizer:
    kind = config.tokenizer_type
    if kind not in TOKENIZERS:
        raise UsageError(f"--tokenizer-type {kind} is not supported; use one of {', '.join(TOKENIZERS)}")
    if config.vocab_extra_ids and kind != "SentencePieceTokenizer":
        raise UsageError(
            f"--vocab-extra-ids {config.vocab_extra_ids} works only with SentencePieceTokenizer, not {kind}; remove it"
        )
    if not parse_special_tokens:
        return TOKENIZERS[kind](config)
    if kind == "HFTokenizer":
        return HFTokenizer(config, parses_markers=True)
    return _ParsingMarkers(TOKENIZERS[kind](config))
