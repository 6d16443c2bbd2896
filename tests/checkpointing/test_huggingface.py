import copy
import shutil
from dataclasses import replace

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import save_file

import megatron
from megatron.checkpointing import native
from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.hf import writer
from megatron.checkpointing.source import logical_tensors
from megatron.errors import UsageError
from megatron.parallel import Mesh, launch
from megatron.parallel.slices import parameter_layouts
from tests.checkpointing.sources import (
    GEMMA,
    IDS,
    NEOX,
    OLMO,
    VARIANTS,
    assert_identical,
    convert,
    edit_json,
    hf_tensors,
    load_hf,
    make_hf,
    make_tokenizer,
)
from tests.models import GPT, LLAMA, assert_matches, build, reader, reference
from tests.ranks import on_ranks

CHUNKED = {"ds_sequence_parallel_fpdt": True, "ds_sequence_parallel_fpdt_chunk_size": 4}


def gradients_by_logical_name(model, folder):
    """A checkpoint that has the model's gradients in place of its weights."""
    twin = copy.deepcopy(model)
    for parameter, original in zip(twin.parameters(), model.parameters(), strict=True):
        parameter.data = original.grad
    twin.save_pretrained(folder)
    return open_checkpoint(folder)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_gives_transformers_logits_gradients_and_decoding(variant, tmp_path):
    peer = make_hf(tmp_path, variant)
    expected = peer(IDS).logits
    expected.sin().mean().backward()
    gradients = gradients_by_logical_name(peer, tmp_path / "gradients")
    for settings in ({}, CHUNKED):
        model = megatron.from_pretrained(tmp_path, **settings)
        logits, _ = model(IDS)
        assert_matches(logits, expected)
        logits.sin().mean().backward()
        assert_matches(model.embedding.word_embeddings.weight.grad[:101], peer.get_input_embeddings().weight.grad)
        for parameter, layout in parameter_layouts(model):
            assert_matches(parameter.grad, layout.assemble(gradients.read, torch.float32), name=layout.slices[0].name)
        with torch.no_grad():
            _, past = model(IDS[:, :9], get_present=True)
            assert_matches(model(IDS[:, 9:10], layer_past=past)[0], expected[:, 9:10])


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_round_trip_keeps_every_bit_and_the_export_loads_in_transformers(variant, tmp_path):
    peer = make_hf(tmp_path / "in", variant, torch.bfloat16)
    output = convert(convert(tmp_path / "in", tmp_path / "native", "native"), tmp_path / "out", "hf")
    assert_identical(hf_tensors(output), hf_tensors(tmp_path / "in"))
    exported, original = load_hf(output), load_hf(tmp_path / "in")
    assert (type(exported), exported.dtype, exported.config.eos_token_id) == (type(peer), torch.bfloat16, 2)
    assert torch.equal(exported(IDS).logits, original(IDS).logits)
    assert open_checkpoint(output).config == open_checkpoint(tmp_path / "in").config


def parallel_logits(folder, settings):
    mesh = Mesh(tp=2, sp=2)
    with torch.device(launch.local_device()):
        model = megatron.from_pretrained(folder, mesh=mesh, **settings)
    return mesh.join(model(mesh.split(IDS.to(launch.local_device()), 1))[0], 1).detach().cpu()


@pytest.mark.parametrize(
    ("variant", "settings"), [("gpt2", {}), ("gpt-neo", CHUNKED), ("qwen2, window", {}), ("gpt-neox", {}), ("phi3", {})]
)
def test_ranks_read_their_own_slices(variant, settings, tmp_path):
    expected = make_hf(tmp_path, variant, shard_size="20KB")(IDS).logits
    for logits in on_ranks(4, parallel_logits, tmp_path, settings):
        assert_matches(logits, expected)


def save_native(folder, config):
    read = reader(reference.random_weights(config))
    tensors = (("weights", part, read(part)) for part in logical_tensors(config).values())
    native.save(folder, 0, config, tensors, {}, Mesh.single().world)
    return folder


@pytest.mark.parametrize(
    ("config", "family"),
    [
        (replace(GPT, kv_channels=4), "gpt2"),
        (replace(GPT, kv_channels=4, attention_scale=1.0, add_qkv_bias=False, attention_window=3), "gpt_neo"),
        (replace(LLAMA, hidden_size=36, rope_theta=500), "llama"),
        (replace(LLAMA, attention_window=3), "mistral"),
        (replace(LLAMA, add_qkv_bias=True), "qwen2"),
        (replace(LLAMA, qk_layernorm=True), "qwen3"),
        (replace(GEMMA, attention_window=3, attention_window_layers=(0,), rope_local_theta=20), "gemma3_text"),
        (replace(LLAMA, rotary_percent=0.5), "phi3"),
        (OLMO, "olmo2"),
        (replace(OLMO, attention_window=3, attention_window_layers=(1,)), "olmo3"),
        (replace(LLAMA, layers_without_rotary=(0,)), "smollm3"),
        (NEOX, "gpt_neox"),
    ],
)
def test_our_own_model_is_exported_as_the_family_that_computes_it(config, family, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "file_bytes", lambda config: 10_000)
    weights = reference.random_weights(config) | reference.random_weights(replace(config, add_bias_linear=True))
    monkeypatch.setattr(reference, "random_weights", lambda config: weights)
    exported = load_hf(convert(save_native(tmp_path / "in", config), tmp_path / "out", "hf"))
    assert exported.config.model_type == family
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    assert_matches(exported(IDS).logits, build(config)(IDS)[0])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (replace(LLAMA, hidden_size=36, rotary_percent=0.5, qk_layernorm=True), "rotary_channels is 4, not 8"),
        (replace(GPT, kv_channels=4, num_key_value_heads=2), "num_key_value_heads is 2, not 8"),
        (replace(GPT, kv_channels=4, swiglu=True), "activation is swiglu"),
    ],
)
def test_a_model_that_transformers_does_not_have_is_refused_by_what_differs(config, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        convert(save_native(tmp_path / "in", config), tmp_path / "out", "hf")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("llama", {"model_type": "gemma"}, "model_type 'gemma'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ("llama", {"attention_bias": True}, "attention_bias True with mlp_bias False"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "holds model.layers.1"),
        ("llama", {"intermediate_size": 64}, r"has shape \[48, 32\]; .* \[64, 32\]"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights 'other.safetensors'"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types 'full_attention'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "relu"}, "activation_function 'relu'"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(variant, changes, message, tmp_path):
    make_hf(tmp_path, variant)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UsageError, match=message):
        megatron.from_pretrained(tmp_path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_old_pickled_files_without_a_prefix_and_with_buffers_are_read(is_zip, tmp_path):
    peer = make_hf(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").unlink()
    state = {key.removeprefix("transformer."): tensor for key, tensor in peer.state_dict().items()}
    state["h.0.attn.bias"] = torch.ones(1, 1, 32, 32)
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    model = megatron.from_pretrained(tmp_path)
    assert not model.config.untie_embeddings_and_output_weights
    assert_matches(model(IDS)[0], peer(IDS).logits)


def test_a_head_that_differs_from_the_embeddings_is_kept_whatever_the_config_says(tmp_path):
    peer = make_hf(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_matches(megatron.from_pretrained(tmp_path)(IDS)[0], peer(IDS).logits)


def test_quantized_weights_are_refused(tmp_path):
    make_hf(tmp_path)
    tensors = hf_tensors(tmp_path)
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=r"lm_head\.weight is stored as torch\.int8"):
        megatron.from_pretrained(tmp_path)


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_shard_is_named(damage, tmp_path):
    make_hf(tmp_path, shard_size="20KB")
    victim = sorted(tmp_path.glob("*.safetensors"))[1]
    victim.write_bytes(victim.read_bytes()[:-10])
    if damage == "missing":
        victim.unlink()
    with pytest.raises(UsageError, match=f"{victim.name} is {damage}"):
        megatron.from_pretrained(tmp_path)


def test_a_hub_name_fetches_one_copy_of_the_weights_and_the_tokenizer(tmp_path, monkeypatch):
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    make_hf(remote, shard_size="20KB")
    for name in ("pytorch_model.bin", "model.onnx", "tokenizer.json", "tokenizer_config.json"):
        (remote / name).write_text("{}")
    cache.mkdir()

    def model_info(name):
        if name != "owner/model":
            raise OSError("404")
        return huggingface_hub.ModelInfo(id=name, siblings=[{"rfilename": path.name} for path in remote.iterdir()])

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file: shutil.copy(remote / file, cache))
    output = convert(convert("owner/model", tmp_path / "megatron", "megatron"), tmp_path / "out", "hf")
    assert not {"pytorch_model.bin", "model.onnx"} & {path.name for path in cache.iterdir()}
    assert_identical(hf_tensors(output), hf_tensors(remote))
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (output / name).read_bytes() == (remote / name).read_bytes()
    with pytest.raises(UsageError, match=r"owner/typo is not a folder, .* 404"):
        megatron.from_pretrained("owner/typo")


def test_a_top_level_original_length_wins_as_it_does_in_transformers(tmp_path):
    make_hf(tmp_path / "in", "llama3")
    edit_json(tmp_path / "in/config.json", original_max_position_embeddings=8)
    expected = load_hf(tmp_path / "in")(IDS).logits
    assert_matches(megatron.from_pretrained(tmp_path / "in")(IDS)[0], expected)
    assert_matches(load_hf(convert(tmp_path / "in", tmp_path / "out", "hf"))(IDS).logits, expected)


@pytest.mark.parametrize("weight_map", [[], None, {"lm_head.weight": 1}])
def test_a_malformed_index_is_named(weight_map, tmp_path):
    make_hf(tmp_path, shard_size="20KB")
    edit_json(tmp_path / "model.safetensors.index.json", weight_map=weight_map)
    with pytest.raises(UsageError, match=r"index\.json has no weight_map"):
        open_checkpoint(tmp_path)


def test_every_chat_template_travels_through_every_format(tmp_path):
    templates, folder = {"default": "A", "tool_use": "B"}, tmp_path / "in"
    make_hf(folder)
    make_tokenizer(folder, chat_template=templates)
    for to in ("native", "megatron", "hf"):
        folder = convert(folder, tmp_path / to, to)
    convert(tmp_path / "native", folder, "hf", "--overwrite")
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == templates
