"""Small transformers models, and prompts for them."""

import copy

import torch
import transformers

from tests.checkpointing.sources import EAGER, EXPERT_VARIANTS, VARIANTS

PAD = 0
ONE_LAYER = {"num_hidden_layers": 1}  # for tests on ranks, whose time goes with the number of collectives
# One variant of each family whose layer differs from Llama's and GPT-2's.
NEWER_FAMILIES = ["qwen3", "gemma3", "phi3", "olmo2", "olmo3", "smollm3", "gpt-neox", *EXPERT_VARIANTS]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make(variant="llama", kind=transformers.AutoModelForCausalLM, seed=0, **changes):
    """The same model on every rank, with large weights and no zero bias."""
    torch.manual_seed(seed)
    family, settings = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings) | {"pad_token_id": PAD} | changes)
    model = kind.from_config(config, **EAGER)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float(parameter.dim() == 1 and name.endswith("weight")), 0.2)
    return model.eval().to(DEVICE)


def prompts(lengths=(3, 5, 8), side="left", seed=0, pad=PAD):
    generator, width = torch.Generator().manual_seed(seed), max(lengths, default=4)
    ids = torch.randint(3, 101, (len(lengths), width), generator=generator)
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids.masked_fill(mask == 0, pad).to(DEVICE), "attention_mask": mask.to(DEVICE)}
