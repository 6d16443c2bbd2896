"""These download models, and skip where the hub cannot be reached. `pytest -m hub` adds the slow ones."""

import copy

import pytest
import torch
import transformers

import megatron
from tests.ranks import on_ranks

GPT2, NEO, SMOL = "openai-community/gpt2", "EleutherAI/gpt-neo-125m", "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ["A model that is split over many processes should", "Hello", "The capital of France is"]
# MKL sums a product of a few rows in another order. That alone moves GPT-Neo's logits by about 2e-4, in transformers as
# here, so only a longer sentence compares the masks and not two roundings.
LONG = "It was the best of times, it was the worst of times, it was the age of wisdom, it was"


def load(name, tp=1):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    model = megatron.init_inference(copy.deepcopy(peer), mp_size=tp, dtype=torch.float32)
    return model, peer.to(model.device), tokenizer


@pytest.mark.parametrize(("name", "sentences"), [(GPT2, [PROMPTS[0], LONG]), (NEO, [LONG])])
@torch.no_grad()
def test_neither_a_missing_mask_nor_padding_changes_the_logits(name, sentences):
    model, peer, tokenizer = load(name)
    ids = tokenizer(PROMPTS[0], return_tensors="pt").input_ids.to(model.device)
    bare = model(ids, use_cache=True, return_dict=True).logits
    assert torch.equal(bare, model(ids, attention_mask=torch.ones_like(ids), use_cache=True, return_dict=True).logits)

    to_32 = {"padding": "max_length", "max_length": 32, "return_tensors": "pt"}
    for side in ("left", "right"):
        ids, mask = tokenizer(PROMPTS[0], padding_side=side, **to_32).to(model.device).values()
        first, second = (model(ids.where(mask == 1, pad), attention_mask=mask).logits[mask == 1] for pad in (0, 500))
        assert torch.equal(first, second)

    for sentence in sentences:
        ids = tokenizer(sentence, return_tensors="pt").input_ids.to(model.device)
        padded = tokenizer(sentence, **to_32).to(model.device)
        ours, theirs = ((m(**padded).logits[:, : ids.size(1)] - m(ids).logits).abs().max() for m in (model, peer))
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
