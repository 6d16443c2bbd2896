"""A model means the same in Lockstep, in transformers and in its export."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import megatron
from megatron.checkpointing import hf_files, native
from megatron.checkpointing.formats import open_checkpoint
from megatron.config.run import TokenizerConfig
from megatron.data.tokenizer import build_tokenizer
from megatron.errors import UsageError
from megatron.parallel import Mesh
from megatron.parallel.group import Group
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
    assert hf_files.padding_id(source, TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=100)) == 32
    assert hf_files.padding_id(source, TokenizerConfig(tokenizer_type="ByteTokenizer")) is None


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
    state, files = {"tokenizer": asdict(tokenizer)}, hf_files.for_run(None, tokenizer)
    native.save(tmp_path / "run", 1, config, tensors, state, Group(), files)
    theirs = transformers.AutoTokenizer.from_pretrained(convert(tmp_path / "run", tmp_path / "out", "hf"))
    assert theirs.encode(text) == ours.tokenize(text)
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.eod)
    assert theirs.decode(theirs.encode(text)) == text


LINES = [line for line in argparse.__doc__.splitlines() if line]
TEXT = "The module's 2024 parser,  and its 'help'"
OWN_CODE = """
from pathlib import Path

import transformers

from .letter_rules import fold


class LetterTokenizer(transformers.PreTrainedTokenizer):
    vocab_files_names = {"letters_file": "letters.list"}

    def __init__(self, letters_file, **settings):
        self.letters = Path(letters_file).read_text()
        super().__init__(**settings)

    @property
    def vocab_size(self):
        return len(self.letters)

    def get_vocab(self):
        return {letter: number for number, letter in enumerate(self.letters)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return list(fold(text))

    def _convert_token_to_id(self, token):
        return self.letters.index(token)

    def _convert_id_to_token(self, index):
        return self.letters[index]

    def save_vocabulary(self, folder, filename_prefix=None):
        path = Path(folder) / "letters.list"
        path.write_text(self.letters)
        return (str(path),)
"""


@pytest.fixture(scope="module")
def every_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([*LINES, *["2024"] * 50], 300, special_tokens=["<|endoftext|>"], show_progress=False)
    vocab, merges = bpe.save_model(str(folder))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_prefix=folder / "sp", vocab_size=150, model_type="bpe", minloglevel=2
    )
    transformers.GPT2Tokenizer(vocab, merges).save_pretrained(folder / "gpt2")
    transformers.Qwen2Tokenizer(vocab, merges).save_pretrained(folder / "qwen2")
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(folder / "no vocabulary")
    own = folder / "own"
    own.mkdir()
    (own / "letters.py").write_text(OWN_CODE)
    (own / "letter_rules.py").write_text("fold = str.lower\n")
    (own / "letters.list").write_text("".join(map(chr, range(32, 127))))
    settings = {"tokenizer_class": "LetterTokenizer", "auto_map": {"AutoTokenizer": ["letters.LetterTokenizer", None]}}
    (own / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "~"}))

    def from_transformers(name, **options):
        return TokenizerConfig(tokenizer_type="HFTokenizer", tokenizer_model=str(folder / name), **options)

    pieces = str(folder / "sp.model")
    with pytest.MonkeyPatch.context() as patch:  # transformers copies a tokenizer's code into this cache to run it
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules"))
        patch.syspath_prepend(folder / "modules")
        yield {
            "bytes": TokenizerConfig(tokenizer_type="ByteTokenizer"),
            "ids": TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=256),
            "bpe": TokenizerConfig(tokenizer_type="GPT2BPETokenizer", vocab_file=vocab, merge_file=merges),
            "pieces": TokenizerConfig(tokenizer_type="GPTSentencePieceTokenizer", tokenizer_model=pieces),
            "more pieces": TokenizerConfig(tokenizer_type="SentencePieceTokenizer", tokenizer_model=pieces),
            **{name: from_transformers(name) for name in ("gpt2", "qwen2", "no vocabulary")},
            "own code": from_transformers("own", trust_remote_code=True),
        }


def save_run(folder, start, tokenizer, is_finetuned):
    """A run's checkpoint with the model of `start`. One that was not fine-tuned has none of transformers' configs."""
    tensors = [("weights", part, start.read(part)) for part in native.logical_tensors(start.config).values()]
    files = hf_files.for_run(start if is_finetuned else None, tokenizer)
    native.save(folder, 1, start.config, tensors, {"tokenizer": asdict(tokenizer)}, Group(), files)
    return folder


@pytest.mark.parametrize(
    "variant",
    [
        "gpt2",
        "gpt-neo",
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma3",
        "phi3",
        "olmo2",
        "olmo3",
        "smollm3",
        "gpt-neox",
    ],
)
@pytest.mark.parametrize(
    "name", ["bytes", "ids", "bpe", "pieces", "more pieces", "gpt2", "qwen2", "no vocabulary", "own code"]
)
def test_every_tokenizer_gives_the_runs_ids_beside_every_family(name, variant, every_tokenizer, tmp_path):
    if "pieces" in name:
        pytest.importorskip("google.protobuf", reason="transformers reads a SentencePiece model with protobuf")
    family = make_hf(tmp_path / "in", variant, vocab_size=320).config.model_type
    tokenizer, text = every_tokenizer[name], "0 10 110 25" if name == "ids" else TEXT
    ours = build_tokenizer(tokenizer)
    for is_finetuned in (False, True):
        run = save_run(tmp_path / f"run-{is_finetuned}", open_checkpoint(tmp_path / "in"), tokenizer, is_finetuned)
        export = convert(run, tmp_path / f"out-{is_finetuned}", "hf")
        assert json.loads((export / "config.json").read_text())["model_type"] == family
        for is_trusted in {tokenizer.trust_remote_code, True}:
            theirs = transformers.AutoTokenizer.from_pretrained(export, trust_remote_code=is_trusted or None)
            assert (theirs.encode(text), theirs.eos_token_id) == (ours.tokenize(text), ours.eod)
        for folder in (run, export):
            stored = replace(open_checkpoint(folder).tokenizer, trust_remote_code=tokenizer.trust_remote_code)
            assert build_tokenizer(stored).tokenize(text) == ours.tokenize(text)


def test_a_stored_tokenizers_code_runs_only_when_the_user_allows_it(every_tokenizer, tmp_path):
    make_hf(tmp_path / "in", "qwen2")
    run = save_run(tmp_path / "run", open_checkpoint(tmp_path / "in"), every_tokenizer["own code"], False)
    export = convert(convert(run, tmp_path / "copy", "native"), tmp_path / "out", "hf")
    assert json.loads((export / "config.json").read_text())["eos_token_id"] == ord("~") - 32
    untrusted = replace(every_tokenizer["own code"], trust_remote_code=False)
    for tokenizer in (untrusted, open_checkpoint(run).tokenizer, open_checkpoint(export).tokenizer):
        with pytest.raises(UsageError, match="add --trust-remote-code"):
            build_tokenizer(tokenizer)

    start = open_checkpoint(export)
    again = save_run(tmp_path / "again", start, replace(start.tokenizer, trust_remote_code=True), True)
    stored = replace(open_checkpoint(again).tokenizer, trust_remote_code=True)
    assert build_tokenizer(stored).tokenize("Ab") == [ord("a") - 32, ord("b") - 32]
    convert(tmp_path / "in", export, "hf", "--overwrite")
    assert not list(export.glob("letter*"))


@pytest.mark.hub
def test_a_model_that_transformers_has_cached_loads_offline(tmp_path):
    def python(code, **settings):
        environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), **settings}
        subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], check=True)

    # That leaves most of the repository's files out.
    name = "HuggingFaceTB/SmolLM2-135M"
    python(f"import transformers; transformers.AutoModelForCausalLM.from_pretrained({name!r})")
    python(f"import megatron; megatron.from_pretrained({name!r})", HF_HUB_OFFLINE="1")
