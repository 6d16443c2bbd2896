"""Downloads about 1.6 GB, so it runs only with `pytest -m hub`."""

import pytest
import torch
import transformers

import megatron
from tests.checkpointing.sources import assert_identical, convert, load_hf
from tests.models import assert_matches

TEXT = "A model that is split over many processes should compute what one process computes. " * 20


@pytest.mark.hub
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/gpt-neo-125m", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"]
)
@torch.no_grad()
def test_a_real_model_matches_transformers_and_returns_bit_for_bit(name, tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    assert ids.size(1) > 256, "longer than GPT-Neo's window"
    original = transformers.AutoModelForCausalLM.from_pretrained(name)
    middle = convert(name, tmp_path / "native", "native")
    if "EleutherAI" not in name:  # Megatron-DeepSpeed has no windows and no parallel residual
        middle = convert(middle, tmp_path / "megatron", "megatron", "--target-tp 3 --target-pp 2")
    output = convert(middle, tmp_path / "hf", "hf")
    assert_identical(load_hf(output).state_dict(), original.state_dict())
    assert torch.equal(transformers.AutoTokenizer.from_pretrained(output)(TEXT, return_tensors="pt").input_ids, ids)

    # Pythia's logits are over 1000, and transformers' own fp32 result is off by more than the tolerance.
    dtype = torch.float64 if "pythia" in name else torch.float32
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    logits, expected = megatron.from_pretrained(name)(ids)[0], peer(ids).logits
    print(f"{name}: logits differ by {(logits - expected).abs().max():.2g} at size {expected.abs().max():.3g}")
    assert_matches(logits, expected)
