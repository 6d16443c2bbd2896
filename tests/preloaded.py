"""What the fork server does once, so that no rank has to."""

import gc
from contextlib import suppress
from importlib import import_module

gc.disable()  # imports leave little garbage, and looking for it takes a sixth of their time
for name in ("core", "inference.engine", "inference.hybrid", "training.loop"):
    import_module(f"megatron.{name}")
for name in ("AutoModelForCausalLM", "GPT2Model", "GPTNeoModel", "LlamaModel", "MistralModel", "Qwen2Model"):
    getattr(import_module("transformers"), name)  # transformers imports a class when it is first asked for
import_module("pytest")
with suppress(ImportError):  # `make wheels` leaves it out
    import_module("torch.utils.tensorboard")

with suppress(ImportError):  # only `make env` installs it
    import_module("peft")

gc.freeze()  # DeepSpeed collects garbage several times for each engine, which would walk through every module
gc.enable()
