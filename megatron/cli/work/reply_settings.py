"""How a chat model's replies are decoded: as its generation config says, unless the user says otherwise."""

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

_REPLY_TOKENS = 1024  # the longest reply, if neither the user nor the generation config gives a length
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
_FOLLOWED = (
    *_SAMPLING,
    *("do_sample", "max_new_tokens", "min_new_tokens", "stop_strings", "renormalize_logits"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id"),
)
# These do not change a reply's text, or are the caller's to set. `max_length` would count the whole conversation.
_NOT_NEEDED = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "use_cache", "cache_implementation"),
    *("return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states"),
    *("transformers_version", "_from_model_config"),
)
# Configs that older releases of transformers wrote spell these out.
_WITHOUT_EFFECT = {"num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "length_penalty": 1}


def reply_settings(stored: Mapping[str, Any], given: Mapping[str, Any], greedy: bool) -> dict[str, Any]:
    """Arguments of transformers' `generate`. Those `given` replace the `stored`, and one of sampling turns that on."""
    followed = {name: value for name, value in stored.items() if name in _FOLLOWED and value is not None}
    settings = {"max_new_tokens": _REPLY_TOKENS, **followed, **given}
    asks_for_sampling = any(name in given for name in _SAMPLING)
    if not greedy and (asks_for_sampling or settings.get("do_sample")):
        return settings | {"do_sample": True}
    return {name: value for name, value in settings.items() if name not in _SAMPLING} | {"do_sample": False}


def unfollowed(stored: Mapping[str, Any]) -> list[str]:
    """The settings of a generation config that could change transformers' reply, but not ours."""
    known = vars(GenerationConfig()).keys() - {*_FOLLOWED, *_NOT_NEEDED}
    return [name for name, value in stored.items() if name in known and value and value != _WITHOUT_EFFECT.get(name)]
