"""Tiny transformers models, and batches for them."""

import torch
import transformers

SIZES = {"vocab_size": 64, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6, "pad_token_id": 0}
GATED = {"intermediate_size": 40, "num_key_value_heads": 3, "head_dim": 8}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
FAMILIES = {
    "llama": GATED | {"max_position_embeddings": 12, "rope_parameters": DYNAMIC},
    "gemma2": GATED | {"attn_logit_softcapping": None, "final_logit_softcapping": 2.0},
    "granite": GATED | {"attention_multiplier": 0.7, "logits_scaling": 3.0},
    "mixtral": GATED | {"num_local_experts": 4},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tiny(family, **settings):
    torch.manual_seed(0)
    settings = SIZES | FAMILIES.get(family, GATED) | {"initializer_range": 0.2} | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train()


def batch_of(kind, seed=0, length=19):
    """Of the kind "plain", "padded" or "packed"."""
    ids = torch.randint(1, 64, (2, length), generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    batch, places = {"input_ids": ids, "labels": ids.clone()}, torch.arange(length, device=DEVICE)
    if kind == "padded":
        left, right = length * 2 // 5, length * 4 // 5
        batch["attention_mask"] = torch.stack([places >= left, places < right]).long()
        batch["labels"][0, : left + 1] = -100
    if kind == "packed":
        batch["position_ids"] = torch.stack([places % (length * 3 // 4), places % 4])
    return batch


def assert_same_gradients(model, reference):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-5, rtol=1e-4, msg=lambda text: f"{name}: {text}")  # noqa: B023
