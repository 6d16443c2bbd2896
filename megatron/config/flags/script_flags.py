"""A script may already have a flag of its own under a name that Lockstep took later. The script's flag then stays."""

import argparse
from collections.abc import Callable

from megatron.config.flags.parser import build_parser
from megatron.config.flags.table import FLAGS
from megatron.errors import UsageError

ExtraArgsProvider = Callable[[argparse.ArgumentParser], argparse.ArgumentParser | None]

# ModelConfig had these fields before they had flags, so a script's flag of the same name sets the field.
_READ_FROM_SCRIPTS = {
    *("add_qkv_bias", "attention_scale", "attention_window", "attention_window_layers", "rope_scaling"),
    *("rope_scaling_factor", "rope_low_freq_factor", "rope_high_freq_factor", "rope_original_max_position_embeddings"),
}
# A script with one of these has its own code for it, so Lockstep must not act on the value too.
LEFT_TO_SCRIPTS = {
    *("calculate_per_token_loss", "fused_kernels", "embedding_scale", "geglu", "norm_placement", "parallel_residual"),
    *("qk_layernorm", "qk_layernorm_all_heads", "layers_without_rotary", "no_rope_freq", "rope_local_theta"),
    *("rope_attention_factor", "rope_beta_fast", "rope_beta_slow", "rope_truncate", "rope_short_factors"),
    *("rope_long_factors", "rope_type", "rotary_base", "rotary_scaling_factor", "use_rope_scaling"),
    *("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "context_parallel_size"),
    *("layers_without_experts", "moe_router_pre_softmax", "moe_ffn_hidden_size", "moe_shared_expert_gate"),
    "moe_shared_expert_intermediate_size",
}


def script_parser(provider: ExtraArgsProvider | None) -> tuple[argparse.ArgumentParser, set[str]]:
    """The parser with the script's flags, and those of the table's destinations that are now the script's."""
    parser = build_parser(conflict_handler="resolve")
    ours = [action for action in parser._actions if action.dest in FLAGS]  # argparse has no public list of them
    if provider:
        parser = provider(parser) or parser
    replaceable = _READ_FROM_SCRIPTS | LEFT_TO_SCRIPTS
    for action in ours:
        redefined = [name for name in FLAGS[action.dest].names if name not in action.option_strings]
        if redefined and action.dest not in replaceable:
            raise UsageError(f"extra_args_provider adds {redefined[0]}, which is a flag already; rename or remove it")
    added = [action for action in parser._actions if action.dest in replaceable and action not in ours]
    defaults = {action.dest: action.default for action in reversed(added)}  # argparse takes the first
    parser.set_defaults(**defaults)
    return parser, set(defaults)
