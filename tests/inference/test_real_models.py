"""These download models, and skip where the hub cannot be reached. `pytest -m hub` adds the slow ones."""

import copy

import pytest
import torch
import transformers

import megatron
from tests.ranks import on_ranks

GPT2, NEO, SMOL = "openai-community/gpt2", "EleutherAI/gpt-neo-125m", "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ["A model that is split over many processes should", "Hello", "The capital of France is"]


def load(name, tp=1):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    model = megatron.init_inference(copy.deepcopy(peer), mp_size=tp, dtype=torch.float32)
    return model, peer.to(model.device), tokenizer


@pytest.mark.parametrize("name", [GPT2, NEO])
@torch.no_grad()
def test_neither_a_missing_mask_nor_padding_changes_the_logits(name):
    model, peer, tokenizer = load(name)
    ids = tokenizer(PROMPTS[0], return_tensors="pt").input_ids.to(model.device)
    bare = model(ids, use_cache=True, return_dict=True).logits
    assert torch.equal(bare, model(ids, attention_mask=torch.ones_like(ids), use_cache=True, return_dict=True).logits)

    padded = tokenizer(PROMPTS[0], padding="max_length", max_length=32, return_tensors="pt").to(model.device)
    ours, theirs = ((each(**padded).logits[:, : ids.size(1)] - each(ids).logits).abs().max() for each in (model, peer))
    print(f"{name}: padding moves our logits by {ours:.2g}, and transformers' by {theirs:.2g}")
    assert ours <= max(2e-4, theirs)


def generates_as_transformers(name, tp):
    model, peer, tokenizer = load(name, tp)
    inputs = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt").to(model.device)
    for beams in (1, 3):
        settings = {
            "max_new_tokens": 16,
            "num_beams": beams,
            "do_sample": False,
            "pad_token_id": tokenizer.eos_token_id,
        }
        assert torch.equal(model.generate(**inputs, **settings), peer.generate(**inputs, **settings))


@pytest.mark.hub
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("name", [GPT2, NEO, SMOL])
def test_greedy_and_beam_output_equals_transformers_on_left_padded_batches(name, tp):
    on_ranks(tp, generates_as_transformers, name, tp, timeout=280)
