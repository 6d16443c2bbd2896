"""Lockstep: a model-parallel transformer whose answer does not depend on how it is split."""

import pkgutil

from megatron.lazy import lazy_names

__version__ = "0.1.0"

# megatron-core installs `megatron.core` as part of a namespace package, which this file would otherwise hide.
__path__ = pkgutil.extend_path(__path__, __name__)

__getattr__ = lazy_names(
    __name__,
    {
        "megatron.checkpointing.pretrained": "from_pretrained",
        "megatron.any_model.forward": "init_sequence_parallel",
        "megatron.any_model.trainer": "SequenceParallelTrainer",
        "megatron.inference.engine": "init_inference",
        "megatron.inference.hybrid": "init_hybrid_engine",
        "megatron.inference.policy": "TransformerPolicy",
        "megatron.compat.initialize": "initialize_megatron",
        "megatron.compat.global_vars": """get_args get_timers get_tokenizer get_tensorboard_writer get_wandb_writer
            get_num_microbatches update_num_microbatches get_current_global_batch_size""",
        "megatron.compat.utils": "print_rank_0 print_rank_last is_rank_0 is_last_rank",
    },
)
