"""The largest sizes that are accepted. They lie well above real use, so that a few stray zeros are refused at once."""

from megatron.config.rules import flag
from megatron.errors import UsageError

LIMITS = {
    "num_layers": 1024,
    "hidden_size": 2**17,
    "ffn_hidden_size": 2**20,
    "num_attention_heads": 4096,
    "kv_channels": 2**17,
    "vocab_size": 2**24,
    "make_vocab_size_divisible_by": 2**16,
    "seq_length": 2**26,
    "max_position_embeddings": 2**26,
    "micro_batch_size": 2**16,
    "global_batch_size": 2**22,
    "train_iters": 10**9,
    "train_samples": 10**12,
    "train_tokens": 10**16,
    "eval_iters": 10**6,
    "num_workers": 256,  # of the data loader
    "workers": 1024,  # of preprocessing
    "passkey_lengths": 2**26,
    "passkey_trials": 10**4,
}
LONGEST_DEFAULT_EVALUATION = 8192  # tokens; `evaluate` tries a longer context only when it is asked to
ROUNDING_MARGIN = 3  # to `verify`, a difference of more than this many rounding floors is a fault


def check(name: str, value: int | None) -> None:
    """`name` is a config's field, or a flag's destination. One without a limit passes."""
    if value is not None and name in LIMITS and value > LIMITS[name]:
        raise UsageError(f"{flag(name)} {value} is above the limit of {LIMITS[name]:,}; check its number of zeros")
