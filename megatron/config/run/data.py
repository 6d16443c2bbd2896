"""The tokenizer and the data."""

from dataclasses import dataclass
from typing import Annotated

from megatron.config.rules import Config, NotNegative, Positive, one_of

TOKENIZER_TYPES = (
    "GPT2BPETokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "HFTokenizer",
    "NullTokenizer",
    "ByteTokenizer",
)
# Of Lockstep's commands. As in Megatron-DeepSpeed, `parse_args` itself has none, so that a script can choose its own.
DEFAULT_TOKENIZER = "GPT2BPETokenizer"


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Config):
    tokenizer_type: str
    vocab_file: str | None = None
    merge_file: str | None = None
    tokenizer_model: str | None = None
    vocab_size: Positive[int | None] = None
    vocab_extra_ids: NotNegative[int] = 0
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class DataConfig(Config):
    seq_length: Positive[int]
    data_path: tuple[str, ...] = ()
    split: str = "969, 30, 1"
    train_data_path: tuple[str, ...] = ()
    valid_data_path: tuple[str, ...] = ()
    test_data_path: tuple[str, ...] = ()
    data_cache_path: str | None = None
    dataloader_type: Annotated[str, one_of("single", "cyclic")] = "single"
    data_sharding: bool = True
    num_workers: NotNegative[int] = 2
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    eod_mask_loss: bool = False
    calculate_per_token_loss: bool = False
