"""The families' tables fail closed: what they do not know is refused by name."""

import inspect
import json
import re
from dataclasses import fields, replace

import pytest
import torch
import transformers

import megatron
from megatron.checkpointing import convert as conversion
from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.source import logical_tensors
from megatron.errors import UsageError
from megatron.families import FAMILIES, configs, llama, tensors
from megatron.families.settings import Settings
from megatron.parallel.slices import Slice
from tests.checkpointing.sources import IDS, VARIANTS, assert_identical, convert, edit_json, hf_tensors, make_hf
from tests.models import LLAMA, assert_matches


def read(variant, **changes):
    model_type, settings = VARIANTS[variant]
    document = json.loads(json.dumps({"model_type": model_type, **settings, **changes}))
    return configs.read_config(configs.parse(document))


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_family_knows_every_setting_that_its_transformers_classes_declare_or_read(family):
    theirs = transformers.AutoConfig.for_model(family.model_type)
    model_class = getattr(transformers, family.model_class)
    source = inspect.getsource(inspect.getmodule(model_class))
    if "vision_config" in source:  # a multimodal model follows the text model in this file
        source = source.partition(inspect.getsource(model_class))[0] + inspect.getsource(model_class)
    used = re.findall(r'(?:\bconfig\.|attr\((?:self\.)?config, ")([a-z]\w*)', source)
    assert "vocab_size" in used
    settings = Settings(theirs)
    configs.read_fields(family, settings)
    assert not {name for name in (*used, *(field.name for field in fields(theirs))) if not settings.is_known(name)}


def test_a_declared_setting_that_the_family_does_not_know_is_accepted_only_at_its_default(monkeypatch):
    monkeypatch.setitem(FAMILIES, "gpt2", replace(FAMILIES["gpt2"], harmless=()))
    assert read("gpt2", reorder_and_upcast_attn=False) == read("gpt2")
    with pytest.raises(UsageError, match=r"reorder_and_upcast_attn True is not supported.*only the default, False"):
        read("gpt2", reorder_and_upcast_attn=True)


@pytest.mark.parametrize("variant", ["gpt2", "gpt-neo", "llama", "mistral", "qwen2"])
def test_an_unknown_key_is_refused_in_loading_and_injection(variant, tmp_path):
    model = make_hf(tmp_path, variant, logit_cap=30.0)
    with pytest.raises(UsageError, match=r"config\.json: logit_cap 30\.0 is not supported.*remove it"):
        megatron.from_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"logit_cap 30\.0 is not supported"):
        megatron.init_inference(model)
    edit_json(tmp_path / "config.json", logit_cap=None)
    assert_matches(megatron.from_pretrained(tmp_path)(IDS)[0], model(IDS).logits)


def test_an_unknown_key_that_an_older_release_stored_does_not_stop_the_export(tmp_path):
    make_hf(tmp_path / "in")
    source = open_checkpoint(tmp_path / "in")
    edit_json(source.hf_files["config.json"], team="ours")
    conversion.convert(source, tmp_path / "out", "hf")
    exported = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (exported["model_type"], exported["team"]) == ("llama", "ours")


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("llama", {"sliding_window": 4}),
        ("gpt2", {"attention_chunk_size": 4}),
        ("llama", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", {"is_encoder_decoder": True}),
        ("gpt2", {"add_cross_attention": True}),
        ("llama", {"rope_interleaved": True}),
        ("qwen2", {"use_mrope": True}),
        *((variant, {"attention_bias": True}) for variant in ("qwen3", "gemma3", "olmo2", "olmo3", "smollm3")),
        ("gpt-neox", {"attention_bias": False}),
        ("gpt-neox", {"hidden_act": "relu"}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"final_logit_softcapping": 30.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"hidden_activation": "silu"}),
        ("phi3", {"lm_head_bias": True}),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "modeling_mine.Phi3ForCausalLM"}}),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0, "mrope_section": [2, 2]}}),
        ("qwen2", {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 5.0}}}),
    ],
)
def test_a_setting_that_describes_another_computation_is_refused(variant, changes):
    (name,) = changes
    with pytest.raises(UsageError, match=f"{name}.* not supported"):
        read(variant, **changes)


# What transformers 4 wrote for a model of any family when it saved the defaults too.
SAVED_BY_TRANSFORMERS_4 = {
    **dict.fromkeys(("torchscript", "use_bfloat16", "tf_legacy_loss", "is_decoder", "is_encoder_decoder"), False),
    **dict.fromkeys(("add_cross_attention", "tie_encoder_decoder", "do_sample", "output_attentions"), False),
    **dict.fromkeys(("cross_attention_hidden_size", "finetuning_task", "prefix", "decoder_start_token_id")),
    **{"pruned_heads": {}, "num_beams": 1, "num_beam_groups": 1, "top_k": 50, "tokenizer_class": "LlamaTokenizer"},
    **{"_attn_implementation_autoset": True, "_from_model_config": True, "gradient_checkpointing": True},
}
PHI_CODE = {
    "AutoConfig": "configuration_phi3.Phi3Config",
    "AutoModelForCausalLM": "microsoft/Phi-4-mini-instruct--modeling_phi3.Phi3ForCausalLM",
    "AutoTokenizer": "Xenova/gpt-4o",
}


@pytest.mark.parametrize(
    ("variant", "inert"),
    [
        *((variant, SAVED_BY_TRANSFORMERS_4) for variant in VARIANTS),
        ("llama", {"max_sequence_length": 2048, "transformers.js_config": {"kv_cache_dtype": {}}, "bias": False}),
        ("llama", {"end_token_id": 2, "dropout": 0.0}),  # as DeepSpeed-Chat leaves them
        ("gpt2", {"n_ctx": 8, "_num_labels": 1, "id2label": {"0": "A"}, "task_specific_params": {"a": {}}}),
        ("gpt2", {"reorder_and_upcast_attn": True, "summary_first_dropout": 0.5, "use_cache": False}),
        ("gpt2", {"author": "A", "created_date": "2021-04-28", "license": "MIT"}),
        ("gpt2", {"apply_query_key_layer_scaling": True, "normalize_attention_scores": True}),
        ("gpt2", {"hidden_act": "relu", "intermediate_size": 37, "type_vocab_size": 16, "hidden_dropout_prob": 0.1}),
        ("llama", {"model_name": "a/b", "unsloth_fixed": True, "min_new_tokens": 1, "min_p": 0.1}),
        ("gpt-neo", {"gradient_checkpointing": False, "summary_type": "cls_index", "classifier_dropout": 0.5}),
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "pretraining_tp": 8, "max_length": 4096}),
        ("llama", {"sliding_window": None, "_name_or_path": "a/b", "torch_dtype": "float16", "eos_token_id": [2, 3]}),
        ("llama", {"sliding_window": 32}),  # no shorter than the model's context
        ("mistral", {"attention_bias": False, "unsloth_version": "1", "transformers_version": "4.34.0"}),
        ("qwen2", {"use_mrope": False, "sliding_window": 8, "use_sliding_window": False, "max_window_layers": 1}),
        ("qwen3", {"sliding_window": None, "use_sliding_window": False, "max_window_layers": 28}),
        ("gemma3", {"cache_implementation": "hybrid", "sliding_window_pattern": 6, "attn_logit_softcapping": None}),
        ("phi3", {"auto_map": PHI_CODE, "attention_bias": False, "mlp_bias": False, "embd_pdrop": 0.1}),
        ("phi3", {"auto_map": {}, "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}),
        ("smollm3", {"max_window_layers": 28, "pretraining_tp": 2, "no_rope_layers": [1, 0, 1, 0]}),
        ("gpt-neox", {"attention_probs_dropout_prob": 0, "rope_theta": 50, "partial_rotary_factor": 0.5}),
    ],
)
def test_the_inert_keys_of_published_configs_change_nothing(variant, inert):
    assert read(variant, **inert) == read(variant)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_tensor_that_no_row_names_is_refused(family):
    with pytest.raises(UsageError, match=r"has no place for the tensor layers\.0\.attention\.gain\.weight"):
        tensors.stored_tensors(family, [Slice.whole("layers.0.attention.gain.weight", 8)], 8)


def test_fused_tensors_follow_the_order_of_the_table():
    modules = {"mlp.up": "fused", "mlp.gate": "fused"}
    parts = [part for name, part in logical_tensors(LLAMA).items() if re.match(r"layers\.0\.mlp\.(gate|up)", name)]
    places = tensors.places(tensors.stored_tensors(replace(llama.FAMILY, modules=modules), parts, 8))
    assert places["layers.0.mlp.up.weight"].first_row == 0
    assert places["layers.0.mlp.gate.weight"].first_row == LLAMA.ffn_hidden_size


def test_any_slice_of_an_interleaved_tensor_is_read_from_its_heads(tmp_path):
    fused = make_hf(tmp_path, "gpt-neox").gpt_neox.layers[1].attention.query_key_value.weight
    keys = fused.detach().view(6, 3, 8, 48)[:, 1].reshape(48, 48)
    source = open_checkpoint(tmp_path)
    for dim, span in [(0, range(48)), (0, range(5, 29)), (0, range(9, 12)), (0, range(8, 8)), (1, range(3, 7))]:
        part = Slice("layers.1.attention.key.weight", (48, 48), dim, span)
        assert torch.equal(source.read(part), keys.narrow(dim, span.start, len(span)))


@pytest.mark.parametrize("head", ["embed_out", "lm_head"])
def test_pythias_fp16_files_with_their_buffers_return_bit_for_bit(head, tmp_path):
    make_hf(tmp_path / "in", "gpt-neox", torch.float16)
    weights = hf_tensors(tmp_path / "in")
    buffers = {"bias": torch.ones(1, 1, 4, 4).bool(), "masked_bias": torch.tensor(-1e9)}
    buffers["rotary_emb.inv_freq"] = torch.ones(2)
    state = weights | {f"gpt_neox.layers.0.attention.{name}": tensor for name, tensor in buffers.items()}
    state[f"{head}.weight"] = state.pop("embed_out.weight")
    (tmp_path / "in/model.safetensors").unlink()
    torch.save(state, tmp_path / "in/pytorch_model.bin")
    assert_identical(hf_tensors(convert(tmp_path / "in", tmp_path / "out", "hf")), weights)


def test_phi3_has_dropout_after_its_branches_only_and_its_export_names_no_code(tmp_path):
    make_hf(tmp_path / "in", "phi3")
    edit_json(tmp_path / "in/config.json", auto_map=PHI_CODE, embd_pdrop=0.3)
    output = convert(tmp_path / "in", tmp_path / "out", "hf")
    config = open_checkpoint(output).config
    assert (config.hidden_dropout, config.embedding_dropout) == (0.2, 0)
    assert "auto_map" not in json.loads((output / "config.json").read_text())


def test_a_multimodal_gemma_is_refused_with_a_way_to_its_text_model(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = make_hf(tmp_path / "unused", "gemma3").config
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path / "whole")
    with pytest.raises(UsageError, match=r"'gemma3' is not supported, but .*language_model\.save_pretrained"):
        megatron.from_pretrained(tmp_path / "whole")
    transformers.AutoModel.from_pretrained(tmp_path / "whole").language_model.save_pretrained(tmp_path / "text")
    assert_matches(megatron.from_pretrained(tmp_path / "text")(IDS)[0], whole(IDS).logits)
