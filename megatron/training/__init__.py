"""The training loop and what it is made of."""

from megatron.lazy import lazy_names

__getattr__ = lazy_names(
    __name__,
    {
        "megatron.compat.training": "pretrain get_model",
        "megatron.compat.own_loop": "setup_model_and_optimizer",
        "megatron.compat.optimizer": "get_optimizer_param_scheduler",
    },
)
