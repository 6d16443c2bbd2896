"""What the fork server does once, so that no rank has to."""

import gc
from contextlib import suppress

import megatron.core
import pytest  # noqa: F401
import transformers

import megatron.inference.engine
import megatron.inference.hybrid
import megatron.training.loop  # noqa: F401

for name in ("AutoModelForCausalLM", "GPT2Model", "GPTNeoModel", "LlamaModel", "MistralModel", "Qwen2Model"):
    getattr(transformers, name)  # transformers imports a class when it is first asked for

with suppress(ImportError):  # `make wheels` leaves it out
    import torch.utils.tensorboard  # noqa: F401

with suppress(ImportError):  # only `make env` installs it
    import peft  # noqa: F401

gc.freeze()  # DeepSpeed collects garbage several times for each engine, which would walk through every module
