"""--load of the other formats, and the export of what training saved."""

import argparse
import json

import pytest
import sentencepiece
import tokenizers
import transformers

import megatron
from megatron.config.run import TokenizerConfig
from megatron.data.tokenizer import build_tokenizer
from tests.checkpointing.sources import IDS, assert_identical, convert, hf_tensors, load_hf, make_hf, make_tokenizer
from tests.checkpointing.test_megatron import GROUPED
from tests.checkpointing.upstream_format import write
from tests.models import assert_matches
from tests.ranks import on_ranks
from tests.training.runs import ADAM, FPDT, MODELS, _pretrain, _refusal, assert_same_tensors, layout, pretrain, short

NO_MODEL_FLAGS = f"""
    {ADAM} --seq-length 15 --micro-batch-size 2 --global-batch-size 4 --train-iters 3 --num-workers 0 --eval-iters 0
    --attention-dropout 0 --hidden-dropout 0 --log-interval 1 --lr-warmup-iters 1
"""
NUMBERS = "--tokenizer-type NullTokenizer --vocab-size 100"


def train(ranks, corpus, *flags, run=_pretrain):
    return on_ranks(ranks, run, [*NO_MODEL_FLAGS.split(), "--data-path", str(corpus), *" ".join(flags).split()])[-1]


@pytest.mark.parametrize(
    ("source", "ranks", "flags"),
    [
        ("gpt-neo", 4, f"{layout(2, 2, 3)} {FPDT}"),
        ("qwen2, window", 4, layout(4, 1, 1)),
        ("gpt-neox", 2, layout(2, 1, 1)),
        ("olmo3", 4, layout(2, 2, 1)),
        ("upstream", 2, layout(1, 2, 2)),
    ],
    ids=short,
)
def test_finetuning_needs_no_conversion_and_no_model_flags_in_any_layout(source, ranks, flags, corpus, tmp_path):
    if source == "upstream":
        write(tmp_path / "in", GROUPED, "pipeline", tp=2, pp=2)
    else:
        make_hf(tmp_path / "in", source, vocab_size=110)
    start = f"{NUMBERS} --load {tmp_path}/in --finetune"
    whole = train(1, corpus, start, f"--save {tmp_path}/whole")
    # Under warm-up the first update has a rate of zero.
    first = train(ranks, corpus, start, flags, f"--save {tmp_path}/run --exit-interval 1")
    assert_matches(
        megatron.from_pretrained(tmp_path / "run")(IDS)[0], megatron.from_pretrained(tmp_path / "in")(IDS)[0]
    )
    rest = train(ranks, corpus, flags, f"--load {tmp_path}/run --save {tmp_path}/run")
    assert [step.loss for step in first.steps + rest.steps] == pytest.approx(whole.column("loss").tolist(), rel=1e-5)
    assert_same_tensors(tmp_path / "run", tmp_path / "whole")
    if source != "upstream":
        exported = load_hf(convert(tmp_path / "run", tmp_path / "out", "hf"))
        assert_matches(exported(IDS).logits, megatron.from_pretrained(tmp_path / "run")(IDS)[0])
        assert_identical(*(megatron.from_pretrained(tmp_path / name).state_dict() for name in ("out", "run")))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load {hf}", "add --finetune"),
        ("--load {upstream}", "no run to resume; add --finetune"),
        ("--load {hf} --finetune --hidden-size 64", "hidden_size is 32 there but 64 here"),
        (
            "--load {hf} --skip-train --eval-iters 1 --tokenizer-type ByteTokenizer",
            "vocab_size is 101 there but 257 here",
        ),
        ("--load {upstream} --finetune --save {upstream}", "save to another folder"),
        ("--load {hf} --finetune --save {hf}", "save to another folder"),
    ],
)
def test_a_foreign_checkpoint_is_not_resumed_misread_or_written_into(flags, message, corpus, tmp_path):
    make_hf(tmp_path / "hf")
    write(tmp_path / "upstream", GROUPED)
    typed = flags.format(hf=tmp_path / "hf", upstream=tmp_path / "upstream")
    assert message in train(1, corpus, NUMBERS, typed, run=_refusal)


@pytest.mark.parametrize("zero", [0, 1, 3])
@pytest.mark.parametrize(
    "model", ["--num-attention-heads 4", f"{MODELS['llama']} --hidden-size 36"], ids=["tied", "untied"]
)
def test_one_command_exports_what_any_stage_saved(model, zero, corpus, tmp_path):
    pretrain(2, corpus, model, ADAM, layout(1 + (zero == 1), 1, zero), f"--save {tmp_path}/run --exit-interval 1")
    exported = load_hf(convert(tmp_path / "run", tmp_path / "hf", "hf"))
    assert_matches(exported(IDS).logits, megatron.from_pretrained(tmp_path / "run")(IDS)[0])


def test_the_tokenizer_travels_from_its_files_through_two_runs_to_the_export(corpus, tmp_path):
    words, files = tokenizers.ByteLevelBPETokenizer(), tmp_path / "files"
    words.train_from_iterator(["a few words, and a few more"] * 5, 270, special_tokens=["<|endoftext|>"])
    files.mkdir()
    words.save_model(str(files))
    model = "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --max-position-embeddings 16"
    train(1, corpus, model, f"--vocab-file {files}/vocab.json --merge-file {files}/merges.txt --save {tmp_path}/first")
    files.rename(tmp_path / "moved")
    convert(tmp_path / "first", tmp_path / "hf", "hf")
    train(1, corpus, f"--load {tmp_path}/hf --finetune --save {tmp_path}/second --exit-interval 1")
    output = convert(tmp_path / "second", tmp_path / "out", "hf")
    text = "a few new words"
    assert transformers.AutoTokenizer.from_pretrained(output)(text).input_ids == words.encode(text).ids
    assert_identical(hf_tensors(output), hf_tensors(tmp_path / "hf"))
    assert json.loads((output / "config.json").read_text())["eos_token_id"] == words.token_to_id("<|endoftext|>")


@pytest.mark.parametrize("kind", ["GPTSentencePieceTokenizer", "SentencePieceTokenizer"])
def test_a_sentencepiece_model_gives_the_same_ids_in_transformers(kind, corpus, tmp_path):
    pytest.importorskip("google.protobuf", reason="transformers reads a SentencePiece model with protobuf")
    lines = [line for line in argparse.__doc__.splitlines() if line]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_prefix=tmp_path / "sp", vocab_size=150, model_type="bpe", minloglevel=2
    )
    model = "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --max-position-embeddings 16 --exit-interval 1"
    train(1, corpus, model, f"--tokenizer-type {kind} --tokenizer-model {tmp_path}/sp.model --save {tmp_path}/run")
    output = convert(tmp_path / "run", tmp_path / "hf", "hf")
    ours = build_tokenizer(TokenizerConfig(tokenizer_type=kind, tokenizer_model=f"{tmp_path}/sp.model"))
    theirs = transformers.AutoTokenizer.from_pretrained(output)
    assert theirs(lines).input_ids == [ours.tokenize(line) for line in lines]
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.eod)
    assert load_hf(output).config.eos_token_id == ours.eod


@pytest.mark.parametrize(
    ("settings", "ids"),
    [({"bos_token": None, "eos_token": "w77", "pad_token": "w9"}, [None, 77, 9]), ({}, [1, [2, 5], None])],
    ids=["another", "a copy"],
)
def test_the_special_ids_are_those_of_the_tokenizer_that_finetuning_used(settings, ids, corpus, tmp_path):
    make_hf(tmp_path / "in", eos_token_id=[2, 5])
    make_tokenizer(tmp_path / "in")
    make_tokenizer(tmp_path / "words", **settings)
    flags = f"--tokenizer-type HFTokenizer --tokenizer-model {tmp_path}/words --exit-interval 1"
    train(1, corpus, flags, f"--load {tmp_path}/in --finetune --save {tmp_path}/run")
    exported = load_hf(convert(tmp_path / "run", tmp_path / "out", "hf"))
    for config in (exported.config, exported.generation_config):
        assert [config.bos_token_id, config.eos_token_id, config.pad_token_id] == ids


@pytest.mark.parametrize(("share", "warns"), [(0.5, True), (1.0, False)])
def test_a_scaling_that_the_export_cannot_state_is_announced_before_training(share, warns, corpus, tmp_path):
    make_hf(tmp_path, "phi3", partial_rotary_factor=share)  # with all of a head rotating, it is also a Mistral
    scaling = "--rope-scaling yarn --rope-scaling-factor 2"
    output = train(1, corpus, NUMBERS, scaling, f"--load {tmp_path} --finetune --exit-interval 1").output
    assert ("`convert --to hf` will refuse" in output) == warns
