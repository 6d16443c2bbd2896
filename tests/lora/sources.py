"""Adapters made by peft, and short runs from them."""

import peft
import torch

from tests.checkpointing.sources import make_hf, make_tokenizer
from tests.training.test_finetune import NUMBERS, train

PLAIN_SGD = "--optimizer sgd --sgd-momentum 0 --lr 0.5 --lr-decay-style constant --weight-decay 0 --clip-grad 0"


def make_adapter(folder, variant="llama", **settings):
    """A model in `folder/base`, and in `folder/adapter` an adapter with a large B. Returns peft's model."""
    model = make_hf(folder / "base", variant)
    make_tokenizer(folder / "base")
    model.name_or_path = str(folder / "base")
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=variant == "gpt2", **settings))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, 0, 0.2)
    adapted.save_pretrained(folder / "adapter")
    return adapted.eval()


def tune(ranks, corpus, *flags, **options):
    return train(ranks, corpus, NUMBERS, "--lr-warmup-iters 0", *flags, **options)
