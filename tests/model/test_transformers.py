"""One process against transformers' models with the same weights."""

from dataclasses import replace

import pytest
import torch
import transformers

from megatron.model import GPTModel
from megatron.parallel.slices import load_logical, parameter_layouts
from tests.models import GPT, LLAMA, assert_matches, reader, sample


def gpt2():
    sizes = {"vocab_size": 101, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 50}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    def logical(tensors):
        names = {"wte": "word_embeddings", "wpe": "position_embeddings", "ln_f": "final_norm", "h.": "layers."}
        names |= {"ln_1": "attention_norm", "ln_2": "mlp_norm", "attn.c_proj": "attention.output"}
        names |= {"c_fc": "up", "mlp.c_proj": "mlp.down"}
        result = {}
        for name, tensor in tensors.items():
            tensor = tensor.t() if ".c_" in name else tensor
            name = renamed(name.removeprefix("transformer."), names)
            if "c_attn" in name:
                for part, rows in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                    result[name.replace("attn.c_attn", f"attention.{part}")] = rows
            else:
                result[name] = tensor
        return result

    return replace(GPT, num_attention_heads=4, num_key_value_heads=4), model, logical


def llama():
    sizes = {"vocab_size": 101, "hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, rms_norm_eps=1e-5))
    names = {"embed_tokens": "word_embeddings", "model.norm": "final_norm", "lm_head": "output_layer", "model.": ""}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm", "self_attn": "attention"}
    names |= {".q_": ".query_", ".k_": ".key_", ".v_": ".value_", ".o_": ".output_", "_proj": ""}
    return replace(LLAMA, hidden_size=36), model, lambda tensors: {renamed(k, names): v for k, v in tensors.items()}


def renamed(name, names):
    for old, new in names.items():
        name = name.replace(old, new)
    return name


@pytest.mark.parametrize("family", [gpt2, llama])
def test_logits_loss_gradient_norm_and_updated_weights_equal_transformers(family, device):
    config, peer, logical = family()
    for name, parameter in peer.eval().named_parameters():
        torch.nn.init.normal_(parameter, float(parameter.dim() == 1 and name.endswith("weight")), 0.2)
    model = GPTModel(config)
    load_logical(model, reader(logical(dict(peer.named_parameters()))))
    ids = sample(length=14)[0]
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, peer)]
    for _ in range(2):
        theirs = peer(ids, labels=ids)
        loss, _ = model(ids[:, :-1], labels=ids[:, 1:], loss_mask=torch.ones(3, 13))
        assert_matches(model(ids)[0], theirs.logits)
        assert_matches(loss, theirs.loss)
        (loss + theirs.loss).backward()
        assert_matches(*(torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (model, peer)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    updated = reader(logical(dict(peer.named_parameters())))
    for parameter, layout in parameter_layouts(model):
        assert_matches(parameter, layout.assemble(updated, torch.float32), name=layout.slices[0].name)
