"""The keys of a config, in any family, that say nothing about what the weights compute."""

import re

_KEYS = {
    # Records of where the model came from, and of how it was saved or trained.
    *("model_type", "architectures", "dtype", "name_or_path", "transformers_weights", "tokenizer_class"),
    *("finetuning_task", "gradient_checkpointing", "transformers.js_config", "transformers_js_config"),
    *("model_name", "author", "license", "created_date"),
    # The defaults of a call, of a pipeline or of a trainer's evaluation.
    *("use_cache", "return_dict", "output_hidden_states", "output_attentions", "output_past", "max_new_tokens"),
    *("task_specific_params", "prefix", "keys_to_ignore_at_inference", "cache_implementation", "custom_pipelines"),
    *("min_new_tokens", "min_p", "penalty_alpha", "max_time", "stop_strings"),
    # Ways to run the same model.
    *("chunk_size_feed_forward", "torchscript", "use_bfloat16", "xla_device", "tf_legacy_loss"),
    *("use_flash_attention", "use_flash_attention_2", "use_flash_attn"),
    # Older names for the length of the training sequences. The model takes its length from another key.
    *("n_ctx", "max_sequence_length", "max_seq_len", "seq_length", "model_max_length"),
    # transformers 4 saved these for every model, but used them only in an encoder-decoder.
    *("is_decoder", "tie_encoder_decoder", "cross_attention_hidden_size"),
    "type_vocab_size",  # BERT's, which transformers' tiny test models of all families have
    # Settings of the classification heads.
    *("num_labels", "id2label", "label2id", "problem_type", "token_classification_bias"),
}
_PATTERNS = (
    r"_.*",  # transformers' private attributes
    r".*_version",  # of the tools that wrote the file
    r"unsloth_.*",
    r".*_token_ids?",
    r"summary_.*",  # GPT-2's classification head, which GPT-Neo's files mention too
    r"(.*_)?dropout(_p|_prob|_rate)?",  # a family reads the rates that its model uses
)
_PATTERN = re.compile("|".join(_PATTERNS))


def is_metadata(key: str) -> bool:
    return key in _KEYS or _PATTERN.fullmatch(key) is not None
