"""Which calls of `generate` take our own loop. Whatever is not listed here leaves a call to transformers' loop."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from megatron.execution.hooks import has_forward_hooks, has_global_hooks
from megatron.inference.body import Body, Head
from megatron.inference.loop import Loop
from megatron.model.embedding import Embedding, WordEmbedding
from megatron.model.output import OutputLayer

# The keywords and settings that may have any value.
_KNOWN = {
    # The loop reads these.
    *("inputs", "input_ids", "attention_mask", "generation_config", "streamer", "prefill_chunk_size"),
    *("do_sample", "return_dict_in_generate", "output_scores", "output_logits", "pad_token_id"),
    # These only expand the prompts, or become logits processors and stopping criteria.
    *("num_return_sequences", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "bos_token_id", "eos_token_id"),
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "renormalize_logits"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    # These say where a config came from.
    *("transformers_version", "_from_model_config", "_commit_hash", "_original_object_hash"),
}
# Those that may have one value besides None.
_NEUTRAL = {
    "num_beams": 1,
    "use_cache": True,
    "cache_implementation": "dynamic",
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "synced_gpus": False,
}
# The methods that injection sets on a model or on its base model.
_INJECTED = {"generate", "tie_weights", "resize_token_embeddings", "get_input_embeddings", "set_input_embeddings"}


def with_own_loop(
    model: PreTrainedModel, body: Body, head: object, args: Sequence[Any], options: dict[str, Any]
) -> dict[str, Any]:
    """The keywords of a `generate`, for a model whose class's `forward` is nothing but `head` after `body`."""
    if type(head) is Head and _is_known_call(model, args, options) and _is_known_model(model, body, head):
        return options | {"custom_generate": Loop(body, head, options.get("streamer"))}
    return options


def _is_known_call(model: PreTrainedModel, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    ids = args[0] if args else options.get("input_ids", options.get("inputs"))
    if len(args) > 2 or not isinstance(ids, Tensor) or ids.dim() != 2 or not ids.numel() or not ids.is_cpu:
        return False
    mask = options.get("attention_mask")
    if mask is not None and getattr(mask, "shape", None) != ids.shape:
        return False
    # Under ZeRO-3, transformers' loop keeps the ranks in step unless it is told not to.
    if options.get("synced_gpus") is None and dist.is_initialized() and dist.get_world_size() > 1:
        return False
    given = args[1] if len(args) > 1 else options.get("generation_config")
    configs = [config for config in (given, model.generation_config) if config is not None]
    if any(type(config) is not GenerationConfig for config in configs):
        return False
    settings = (pair for source in (options, *map(vars, configs)) for pair in source.items())
    return all(_is_known_setting(name, value) for name, value in settings)


def _is_known_setting(name: str, value: object) -> bool:
    if value is None or name in _KNOWN:
        return True
    return name in _NEUTRAL and value == _NEUTRAL[name]


def _is_known_model(model: PreTrainedModel, body: Body, head: Head) -> bool:
    """The loop skips the calls of these modules. The layers are for `megatron.model.decoding` to judge."""
    embedding = body.gpt.embedding
    classes: dict[nn.Module, type] = {
        body: Body,
        embedding: Embedding,
        body.get_input_embeddings(): WordEmbedding,
        head.output_layer: OutputLayer,
    }
    if any(type(module) is not kind for module, kind in classes.items()) or body.other_embeddings is not None:
        return False
    weights = embedding.word_embeddings.weight, head.weight
    if body.gpt.mesh.tp > 1 or not all(type(weight) is nn.Parameter and weight.is_cpu for weight in weights):
        return False
    return not has_global_hooks() and all(map(is_unchanged, (model, body.gpt, head, *classes)))


def is_unchanged(module: nn.Module, *own_methods: str) -> bool:
    """Whether it is in evaluation mode, has no hook, and has no method set on it but injection's and these."""
    methods = {name for name in vars(module) if callable(getattr(type(module), name, None))}
    return not module.training and not has_forward_hooks(module) and methods <= {*_INJECTED, *own_methods}
