"""Training, exports and imports against the peft library."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import megatron
from megatron.checkpointing.formats import open_checkpoint
from megatron.cli import inspect
from megatron.config.run import DataConfig
from megatron.data.loader import build_datasets
from megatron.errors import UsageError
from megatron.inference import Generator
from tests.checkpointing.sources import IDS, assert_identical, convert, edit_json, hf_tensors, load_hf, make_hf
from tests.lora.sources import PLAIN_SGD, make_adapter, tune
from tests.models import assert_matches
from tests.ranks import on_ranks
from tests.training.runs import SEQUENCE, _refusal, layout


def samples(corpus):
    training, *_ = build_datasets(DataConfig(data_path=(str(corpus),), seq_length=15), (12, 0, 0), 1234)
    return torch.stack([torch.tensor(training[index]["text"]) for index in range(12)])


def load_adapter(base, adapter):
    return peft.PeftModel.from_pretrained(load_hf(base), adapter)


@pytest.mark.parametrize(
    ("variant", "ranks", "flags"),
    [("llama", 1, ""), ("llama", 2, layout(1, 2, 2)), ("gpt-neox", 2, f"{layout(2)} {SEQUENCE}")],
    ids=["one process", "sp2 zero2", "fused, tp2"],
)
def test_three_steps_from_pefts_adapter_match_peft(variant, ranks, flags, corpus, tmp_path):
    theirs = make_adapter(tmp_path, variant)
    trained = [each for each in theirs.parameters() if each.requires_grad]
    optimizer, losses, norms = torch.optim.SGD(trained, lr=0.5), [], []
    for text in on_ranks(1, samples, corpus)[0].split(4):
        optimizer.zero_grad()
        losses.append(theirs(text, labels=text).loss)
        losses[-1].backward()
        norms.append(torch.nn.utils.get_total_norm([each.grad for each in trained]))
        optimizer.step()

    ours = tune(ranks, corpus, PLAIN_SGD, flags, f"--load {tmp_path}/adapter --finetune --save {tmp_path}/run")
    assert_matches(ours.column("loss"), torch.stack(losses))
    assert_matches(ours.column("grad_norm"), torch.stack(norms))
    exported = load_adapter(tmp_path / "base", convert(tmp_path / "run", tmp_path / "out", "peft"))
    assert_matches(exported(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "v_proj", "lacking"], "use_rslora": True}),
        ("llama, tied and biased", {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["up_proj"]}),
        ("gpt2", {}),
        ("gpt2", {"target_modules": ["c_attn", "mlp.c_proj"]}),
        ("gpt-neo", {"target_modules": ["c_proj", "k_proj"]}),
        ("phi3", {}),
        ("gpt-neox", {}),
    ],
    ids=str,
)
def test_an_adapter_computes_what_peft_does_when_loaded_merged_and_written_again(variant, settings, tmp_path):
    expected = make_adapter(tmp_path, variant, **settings)(IDS).logits
    adapter = tmp_path / "adapter"
    assert_matches(megatron.from_pretrained(adapter)(IDS)[0], expected)
    assert_matches(load_hf(convert(adapter, tmp_path / "merged", "hf"))(IDS).logits, expected)
    again = convert(adapter, tmp_path / "again", "peft")
    assert_identical(hf_tensors(again), hf_tensors(adapter))
    assert_matches(load_adapter(tmp_path / "base", again)(IDS).logits, expected)


@pytest.mark.parametrize("variant", ["llama", "gpt2", "phi3", "gpt-neox"])
def test_a_new_adapter_has_pefts_tensors_and_its_exports_compute_the_same(variant, corpus, tmp_path):
    make_adapter(tmp_path, variant)
    tune(1, corpus, f"--load {tmp_path}/base --finetune --lora-rank 3 --lora-alpha 20 --save {tmp_path}/run")
    adapter = convert(tmp_path / "run", tmp_path / "out", "peft")
    ours, theirs = ({key: each.shape for key, each in hf_tensors(f).items()} for f in (adapter, tmp_path / "adapter"))
    assert ours == theirs

    expected = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)(IDS).logits  # which finds the base by itself
    assert (expected - load_hf(tmp_path / "base")(IDS).logits).abs().max() > 0.05
    assert_matches(megatron.from_pretrained(tmp_path / "run")(IDS)[0], expected)
    assert_matches(load_hf(convert(tmp_path / "run", tmp_path / "merged", "hf"))(IDS).logits, expected)
    assert transformers.AutoTokenizer.from_pretrained(adapter).convert_tokens_to_ids("w7") == 7


def test_generation_inspect_and_megatrons_format_follow_the_adapter(tmp_path, capsys):
    theirs, adapter = make_adapter(tmp_path), tmp_path / "adapter"
    options = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "max_new_tokens": 5, "eos_token_id": None}
    assert Generator(megatron.from_pretrained(adapter)).generate(**options).equal(theirs.generate(**options))
    exported = convert(adapter, tmp_path / "upstream", "megatron", "--target-tp 2")
    assert_matches(megatron.from_pretrained(exported)(IDS)[0], theirs(IDS).logits)
    inspect.main([str(adapter)])
    facts = " ".join(capsys.readouterr().out.split())
    assert f"adapter parameters {theirs.get_nb_trainable_parameters()[0]:,} base model {tmp_path}/base" in facts


def test_a_merged_export_keeps_the_bases_precision_and_an_adapter_may_be_pickled_or_overwritten(tmp_path):
    make_adapter(tmp_path)
    make_hf(tmp_path / "base", dtype=torch.bfloat16)
    adapter, factors = tmp_path / "adapter", load_file(tmp_path / "adapter/adapter_model.safetensors")
    torch.save(factors, adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    assert_identical(hf_tensors(convert(adapter, tmp_path / "out", "peft")), factors)
    merged = convert(adapter, tmp_path / "out", "hf", "--overwrite")
    assert {tensor.dtype for tensor in hf_tensors(merged).values()} == {torch.bfloat16}
    assert not list(merged.glob("adapter*"))


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    make_adapter(folder, target_modules=["q_proj", "v_proj"])
    return folder / "adapter"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora True is not supported"),
        ({"rank_pattern": {"q_proj": 4}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 4}}, "alpha_pattern"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"layers_to_transform": 0}, "layers_to_transform 0"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"a_later_variant": {"size": 2}}, "a_later_variant"),
        ({"r": 4}, r"with r 4 .* shape \[4, 32\]"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"target_modules": ["q_proj"]}, "holds .*v_proj"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "lacks .*k_proj"),
        ({"target_modules": ["layers.0.self_attn.q_proj"]}, "not that module in every layer"),
        ({"target_modules": "("}, "regular expression"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/moved/away/model"}, "base model cannot be read .*set base_model_name_or_path"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_an_adapter_that_would_compute_something_else_is_refused_by_name(changes, message, adapter, tmp_path):
    edit_json(shutil.copytree(adapter, tmp_path / "edited") / "adapter_config.json", **changes)
    with pytest.raises(UsageError, match=message):
        open_checkpoint(tmp_path / "edited")


def test_an_adapter_is_not_written_for_a_model_without_one_or_with_other_angles(adapter, corpus, tmp_path):
    with pytest.raises(UsageError, match="has no LoRA adapter"):
        convert(adapter.parent / "base", tmp_path / "out", "peft")
    tune(1, corpus, f"--load {adapter} --finetune --rotary-base 50 --train-iters 1 --save {tmp_path}/run")
    with pytest.raises(UsageError, match=r"rope_theta is 50.0, not 10000.0\); use --to hf"):
        convert(tmp_path / "run", tmp_path / "out", "peft")
    assert not (tmp_path / "out").exists()


def test_new_words_stay_frozen_and_the_export_says_what_its_base_lacks(adapter, corpus, tmp_path, capsys):
    result = tune(1, corpus, f"--load {adapter} --finetune --vocab-size 104 --train-iters 1 --save {tmp_path}/run")
    assert "from 101 to 105 words" in result.output
    assert "LoRA trains no embedding" in result.output
    exported = load_adapter(adapter.parent / "base", convert(tmp_path / "run", tmp_path / "out", "peft"))
    assert "resize_token_embeddings(105)" in capsys.readouterr().out
    assert_matches(megatron.from_pretrained(tmp_path / "run")(IDS)[0][..., :101], exported(IDS).logits)


def test_other_settings_start_from_the_merged_weights_and_need_finetune(adapter, corpus, tmp_path):
    continued = tune(1, corpus, f"--load {adapter} --finetune --train-iters 1 --save {tmp_path}/run")
    assert "merged" not in continued.output
    unmerged = tune(1, corpus, f"--load {tmp_path}/run --finetune --train-iters 1").steps[0].loss
    for name, flags in {"full": "--lora-rank 0", "other": "--lora-rank 2 --lora-targets o_proj"}.items():
        result = tune(1, corpus, f"--load {tmp_path}/run --finetune --train-iters 1 {flags} --save {tmp_path}/{name}")
        assert "is merged into the weights" in result.output
        assert result.steps[0].loss == pytest.approx(unmerged, rel=1e-5)
    assert json.loads((tmp_path / "full/iter_0000001/manifest.json").read_text())["format_version"] == 1
    other = convert(tmp_path / "other", tmp_path / "out", "peft")
    assert json.loads((other / "adapter_config.json").read_text())["base_model_name_or_path"] is None
    message = tune(1, corpus, f"--load {tmp_path}/run --lora-rank 2", run=_refusal)
    assert "lora_rank is 3 there but 2 here (allowed with --finetune)" in message


def test_a_target_that_the_loaded_family_lacks_is_refused_with_the_names_that_it_has(corpus, tmp_path):
    make_hf(tmp_path, "gpt2")
    message = tune(1, corpus, f"--load {tmp_path} --finetune --lora-rank 2 --lora-targets q_proj", run=_refusal)
    assert "q_proj, which GPT2LMHeadModel does not have; use all-linear, or some of c_attn, c_fc, c_proj" in message
