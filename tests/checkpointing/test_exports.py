"""A model means the same in Lockstep, in transformers and in its export."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
import transformers

import megatron
from megatron.checkpointing import companions, native
from megatron.checkpointing.formats import open_checkpoint
from megatron.data.tokenizer import build_tokenizer
from megatron.parallel import Mesh
from megatron.parallel.group import Group
from megatron.run_config import TokenizerConfig
from tests.checkpointing.sources import IDS, convert, load_hf, make_hf, make_tokenizer
from tests.models import LLAMA, assert_matches
from tests.ranks import on_ranks


def embedding_gradient(folder, ids, tp):
    model = megatron.from_pretrained(folder, mesh=Mesh(tp=tp)).to(megatron.parallel.launch.local_device())
    model(ids[:, :-1], labels=ids[:, 1:], loss_mask=torch.ones_like(ids[:, 1:]))[0].backward()
    table = model.embedding.word_embeddings
    return table.weight.grad[: len(table.words)].cpu()


@pytest.mark.parametrize(("variant", "pad", "tp"), [("llama", 0, 1), ("qwen2", 77, 2), ("gpt2", 5, 1)])
def test_the_padding_words_row_gets_the_gradient_that_transformers_gives_it(variant, pad, tp, tmp_path):
    theirs, ids = make_hf(tmp_path, variant, pad_token_id=pad), IDS.clone()
    ids[:, :2] = pad
    theirs(ids, labels=ids).loss.backward()
    ours = torch.cat(on_ranks(tp, embedding_gradient, tmp_path, ids, tp))
    assert_matches(ours, theirs.get_input_embeddings().weight.grad)


@pytest.mark.parametrize("to", ["native", "megatron"])
def test_the_padding_word_survives_conversion_but_not_another_tokenizer(to, tmp_path):
    make_hf(tmp_path / "in", pad_token_id=32)
    source = open_checkpoint(convert(tmp_path / "in", tmp_path / "out", to))
    assert companions.padding_id(source, TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=100)) == 32
    assert companions.padding_id(source, TokenizerConfig(tokenizer_type="ByteTokenizer")) is None


@pytest.mark.parametrize(
    ("variant", "theta", "scaling"), [("llama", 10000, None), ("llama, linear", 10000, 3), ("llama3", 30, 8)]
)
def test_an_export_states_its_rotary_for_readers_of_either_format(variant, theta, scaling, tmp_path):
    theirs = make_hf(tmp_path / "in", variant)
    path = convert(tmp_path / "in", tmp_path / "out", "hf") / "config.json"
    assert torch.equal(load_hf(path.parent)(IDS).logits, theirs(IDS).logits)
    settings = json.loads(path.read_text())
    assert (settings["rope_theta"], (settings["rope_scaling"] or {}).get("factor")) == (theta, scaling)
    del settings["rope_parameters"], settings["dtype"]
    path.write_text(json.dumps(settings))
    assert torch.equal(load_hf(path.parent)(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize(
    ("kind", "text"),
    [("ByteTokenizer", " naïve\n☃ , \x00\x7f"), ("NullTokenizer", "0 10 110 256 25"), ("HFTokenizer", "w7")],
)
def test_the_runs_tokenizer_loads_from_the_export_and_gives_the_same_ids(kind, text, tmp_path):
    make_tokenizer(tmp_path / "words", size=255, eos_token=None)  # the run adds [PAD] and </s>
    tokenizer = TokenizerConfig(tokenizer_type=kind, vocab_size=256, tokenizer_model=str(tmp_path / "words"))
    ours, config = build_tokenizer(tokenizer), replace(LLAMA, vocab_size=257, hidden_size=36)
    tensors = [("weights", part, torch.ones(part.shape)) for part in native.logical_tensors(config).values()]
    state, files = {"tokenizer": asdict(tokenizer)}, companions.of_run(None, tokenizer)
    native.save(tmp_path / "run", 1, config, tensors, state, Group(), files)
    theirs = transformers.AutoTokenizer.from_pretrained(convert(tmp_path / "run", tmp_path / "out", "hf"))
    assert theirs.encode(text) == ours.tokenize(text)
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.eod)
    assert theirs.decode(theirs.encode(text)) == text


@pytest.mark.hub
def test_a_model_that_transformers_has_cached_loads_offline(tmp_path):
    def python(code, **settings):
        environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), **settings}
        subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], check=True)

    # As transformers fetches a sharded model: that records the repository's files, but leaves most of them out.
    name = "HuggingFaceTB/SmolLM2-135M"
    python(f"import huggingface_hub as hub; hub.snapshot_download({name!r}, allow_patterns=['config.json', 'model*'])")
    python(f"import megatron; megatron.from_pretrained({name!r})", HF_HUB_OFFLINE="1")
