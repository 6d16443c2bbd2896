"""These download models, and skip where the hub cannot be reached. `pytest -m hub` adds the slow ones."""

import copy

import pytest
import torch
import transformers

import megatron
from tests.inference.models import DEVICE
from tests.ranks import on_ranks

GPT2, NEO, SMOL = "openai-community/gpt2", "EleutherAI/gpt-neo-125m", "HuggingFaceTB/SmolLM2-135M"
PYTHIA = "EleutherAI/pythia-70m"
PROMPTS = ["A model that is split over many processes should", "Hello", "The capital of France is"]
# MKL sums a product of a few rows in another order. That alone moves GPT-Neo's logits by about 2e-4, in transformers as
# here, so only a longer sentence compares the masks and not two roundings.
LONG = "It was the best of times, it was the worst of times, it was the age of wisdom, it was"
TO_32 = {"padding": "max_length", "max_length": 32, "return_tensors": "pt"}


def load(name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    return model.to(DEVICE), tokenizer


def error_from_padding(model, tokenizer, sentence):
    ids = tokenizer(sentence, return_tensors="pt").input_ids.to(DEVICE)
    padded = tokenizer(sentence, **TO_32).to(DEVICE)
    return (model(**padded).logits[:, : ids.size(1)] - model(ids).logits).abs().max()


@pytest.mark.parametrize(("name", "sentences"), [(GPT2, [PROMPTS[0], LONG]), (NEO, [LONG])])
@torch.no_grad()
def test_neither_a_missing_mask_nor_padding_changes_the_logits(name, sentences):
    model, tokenizer = load(name)
    model = megatron.init_inference(model, dtype=torch.float32)
    ids = tokenizer(PROMPTS[0], return_tensors="pt").input_ids.to(model.device)
    bare = model(ids, use_cache=True, return_dict=True).logits
    assert torch.equal(bare, model(ids, attention_mask=torch.ones_like(ids), use_cache=True, return_dict=True).logits)

    for side in ("left", "right"):
        ids, mask = tokenizer(PROMPTS[0], padding_side=side, **TO_32).to(model.device).values()
        first, second = (model(ids.where(mask == 1, pad), attention_mask=mask).logits[mask == 1] for pad in (0, 500))
        assert torch.equal(first, second)

    for sentence in sentences:
        error = error_from_padding(model, tokenizer, sentence)
        assert error <= 2e-4 or error <= error_from_padding(*load(name), sentence)


def generates_as_transformers(name, tp):
    peer, tokenizer = load(name)
    model = megatron.init_inference(copy.deepcopy(peer), mp_size=tp, dtype=torch.float32)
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
@pytest.mark.parametrize("name", [GPT2, NEO, SMOL, PYTHIA])
def test_greedy_and_beam_output_equals_transformers_on_left_padded_batches(name, tp):
    on_ranks(tp, generates_as_transformers, name, tp, timeout=280)
