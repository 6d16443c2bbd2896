from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from megatron.errors import UsageError
from megatron.model import ParallelTransformer
from megatron.model.masks import read_mask
from tests import reference
from tests.models import GPT, LLAMA, assert_matches, build, expected_weights

IDS = torch.tensor([[5, 0, 6, 7, 0, 8], [0, 0, 1, 2, 3, 0]])
DOCUMENTS = torch.tensor([[1, 1, 2, 2, 2, 3], [1, 2, 3, 3, 3, 3]])


def masks(*options):
    from megatron.utils import get_ltor_masks_and_position_ids

    return get_ltor_masks_and_position_ids(IDS, 0, *options)


def test_the_dense_mask_and_the_compact_one_keep_documents_apart():
    dense, counted, positions = masks(True, True, True)
    assert torch.equal(dense, ~reference.visibility(6, 6, DOCUMENTS).view(2, 1, 6, 6))
    assert torch.equal(counted, (IDS != 0).float())
    assert positions.tolist() == [[0, 1, 0, 1, 2, 0], [0, 0, 0, 1, 2, 3]]
    assert torch.equal(masks(True, True, True, True)[0], DOCUMENTS)
    dense, counted, positions = masks(False, False, False)
    assert torch.equal(dense, torch.ones(1, 1, 6, 6).triu(1).bool())
    assert (counted.sum(), positions.tolist(), masks(False, False, False, True)[0]) == (12, [[*range(6)]] * 2, None)


def test_dense_masks_of_causality_and_documents_reach_the_kernels_in_compact_form():
    def read(dense, config=GPT):
        return read_mask(dense, config, 2, 0, 6, dense.device)

    causal, documents = (masks(False, reset, False)[0] for reset in (False, True))
    assert (read(causal).explicit, read(causal).key_segments, read(causal).causal) == (None, None, True)
    assert (read(documents).explicit, read(documents).key_segments.tolist()) == (None, DOCUMENTS.tolist())
    assert read(causal, replace(GPT, attention_window=2)).explicit is not None
    for query, key in torch.cartesian_prod(torch.arange(6), torch.arange(6)):
        changed = documents.clone()
        changed[0, 0, query, key] ^= True
        hidden = read(changed).hidden(slice(0, 2), slice(0, 6), slice(0, 6), changed.device)
        assert torch.equal(hidden, changed)


def test_cross_entropy_takes_whole_logits_and_smooths_as_megatron_does():
    from megatron.compat.core import vocab_parallel_cross_entropy

    logits = torch.randn(2, 6, 9)
    wanted = F.one_hot(IDS, 9) * (0.9 - 0.1 / 8) + 0.1 / 8
    assert_matches(vocab_parallel_cross_entropy(logits, IDS, 0.1), -(wanted * logits.log_softmax(2)).sum(2))


def core_config(**changes):
    from megatron.core.transformer import TransformerConfig

    sizes = {name: getattr(LLAMA, name) for name in ("num_layers", "hidden_size", "kv_channels", "ffn_hidden_size")}
    llama = {"normalization": "RMSNorm", "gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}
    return TransformerConfig(**sizes | llama | {"num_attention_heads": 9, "num_query_groups": 3} | changes)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"masked_softmax_fusion": True}, {}),
        (
            {"qk_layernorm": True, "layernorm_zero_centered_gamma": True, "activation_func": F.gelu},
            {"qk_layernorm": True, "apply_layernorm_1p": True, "swiglu": False, "geglu": True},
        ),
    ],
    ids=["llama", "variants"],
)
def test_megatron_cores_config_builds_the_same_stack(theirs, ours):
    config, same = core_config(**theirs), replace(LLAMA, **ours)
    config.use_rotary_position_embeddings = True
    stack, hidden = ParallelTransformer(config).eval(), torch.randn(6, 2, 32)
    stack.load_state_dict(build(same, kind=ParallelTransformer).state_dict())
    plain = reference.visibility(6, 6), torch.arange(6)[None]
    assert_matches(stack(hidden)[0], reference.transformer(same, expected_weights(same), hidden.double(), *plain)[0])


@pytest.mark.parametrize(
    "change",
    [
        {"apply_residual_connection_post_layernorm": True},
        {"activation_func": F.relu},
        {"init_method": torch.nn.init.zeros_},
        {"tensor_model_parallel_size": 3},
        {"num_moe_experts": 4},
        {"moe_router_topk": 3},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_megatron_cores_config_asks_for_in_vain_is_refused(change):
    with pytest.raises(UsageError, match=next(iter(change))):
        ParallelTransformer(core_config(**change))
