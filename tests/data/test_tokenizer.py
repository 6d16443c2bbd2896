import io
import json
import pickle
import random
import re

import pytest
import sentencepiece
import tokenizers
import torch

from megatron.config.run import TokenizerConfig
from megatron.errors import UsageError
from megatron.tokenizer import build_tokenizer

WORDS = ["the", "model", "splits", "across", "ranks", "naïve", "it's", "2048", "<", ">", "/", "|", "EOD", "endoftext"]
LINES = [" ".join(random.Random(line).choices(WORDS, k=9)) for line in range(200)]
PIECES = 40


def build(kind, **options):
    return build_tokenizer(TokenizerConfig(tokenizer_type=kind, **options))


def train_sentencepiece(path, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, vocab_size=PIECES, minloglevel=2, num_threads=1, **options
    )
    path.write_bytes(model.getvalue())
    return str(path)


def save_for_transformers(folder, backend, **special):
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **special}))
    return str(folder)


def train_bpe(special_tokens):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(LINES, vocab_size=290, special_tokens=special_tokens, show_progress=False)
    return bpe


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    bpe = train_bpe(["<|endoftext|>"])
    vocab, merges = bpe.save_model(str(folder))
    model = train_sentencepiece(folder / "pieces.model")
    return {
        "ByteTokenizer": {},
        "GPT2BPETokenizer": {"vocab_file": vocab, "merge_file": merges},
        "SentencePieceTokenizer": {"tokenizer_model": model},
        "GPTSentencePieceTokenizer": {"tokenizer_model": model},
        "HFTokenizer": {"tokenizer_model": save_for_transformers(folder / "hf", bpe, eos_token="<|endoftext|>")},
    }


@pytest.fixture(
    params=["ByteTokenizer", "GPT2BPETokenizer", "SentencePieceTokenizer", "GPTSentencePieceTokenizer", "HFTokenizer"]
)
def tokenizer(request, options):
    return build(request.param, **options[request.param])


def test_text_that_spells_a_control_token_stays_text(tokenizer):
    text = "it's naïve <|endoftext|> the </s> model <EOD> 2048"
    ids = tokenizer.tokenize(text)
    assert tokenizer.eod not in ids
    assert max(*ids, tokenizer.eod) < tokenizer.vocab_size
    assert tokenizer.detokenize(ids) == tokenizer.detokenize(torch.tensor(ids)) == text


def test_every_id_that_a_model_can_emit_decodes(tokenizer):
    ids = [*tokenizer.tokenize("ranks"), *range(tokenizer.vocab_size)]
    assert tokenizer.detokenize(ids).startswith("ranks")


def test_a_tokenizer_is_the_same_in_a_spawned_worker(tokenizer):
    text = "the <|endoftext|> model"
    assert pickle.loads(pickle.dumps(tokenizer)).tokenize(text) == tokenizer.tokenize(text)


def test_gpt2_bpe_gives_transformers_ids(options):
    from transformers import GPT2Tokenizer

    files = options["GPT2BPETokenizer"]
    ours, theirs = build("GPT2BPETokenizer", **files), GPT2Tokenizer(files["vocab_file"], files["merge_file"])
    text = "the  model's\n\n\tranks 2048 ☃ "
    assert ours.tokenize(text) == theirs.encode(text)
    assert (ours.vocab_size, ours.eod) == (len(theirs), theirs.eos_token_id)


def test_sentencepiece_types_number_their_control_tokens_as_upstream_does(options):
    model = options["SentencePieceTokenizer"]
    plain = build("GPTSentencePieceTokenizer", **model)
    extended = build("SentencePieceTokenizer", **model, vocab_extra_ids=2)
    assert (plain.vocab_size, plain.eod) == (PIECES, 2)
    assert (extended.vocab_size, extended.eod) == (PIECES + 7, PIECES + 2)
    assert extended.detokenize(range(PIECES, PIECES + 7)) == "<CLS> <SEP> <EOD> <MASK> <PAD> <extra_id_0> <extra_id_1>"
    assert extended.tokenize(LINES[0]) == plain.tokenize(LINES[0])


def test_a_user_defined_eod_piece_keeps_its_id_and_is_not_read_from_text(tmp_path):
    model = train_sentencepiece(tmp_path / "pieces.model", user_defined_symbols=["<EOD>"])
    tokenizer = build("SentencePieceTokenizer", tokenizer_model=model)
    ids = tokenizer.tokenize("the <EOD> model")
    assert tokenizer.eod == 3 and tokenizer.eod not in ids
    assert tokenizer.detokenize(ids) == "the <EOD> model"


def test_a_model_without_an_end_piece_is_pointed_to_the_type_that_adds_one(tmp_path):
    model = train_sentencepiece(tmp_path / "pieces.model", eos_id=-1)
    with pytest.raises(UsageError, match="--tokenizer-type SentencePieceTokenizer"):
        build("GPTSentencePieceTokenizer", tokenizer_model=model)


def test_a_unigram_model_does_not_find_control_tokens_in_text(tmp_path):
    unigram = tokenizers.SentencePieceUnigramTokenizer()
    unigram.train_from_iterator(LINES, special_tokens=["<unk>", "</s>"], unk_token="<unk>", show_progress=False)
    tokenizer = build("HFTokenizer", tokenizer_model=save_for_transformers(tmp_path, unigram, eos_token="</s>"))
    ids = tokenizer.tokenize("the </s> model")
    assert tokenizer.eod not in ids
    assert tokenizer.detokenize(ids) == "the </s> model"
    assert tokenizer.tokenize(LINES[0]) == unigram.encode(LINES[0]).ids


def test_an_added_end_token_lies_inside_the_vocabulary(tmp_path):
    bpe = train_bpe([])
    tokenizer = build("HFTokenizer", tokenizer_model=save_for_transformers(tmp_path, bpe))
    assert (tokenizer.eod, tokenizer.vocab_size) == (bpe.get_vocab_size() + 1, bpe.get_vocab_size() + 2)
    assert tokenizer.eod not in tokenizer.tokenize("the </s> model")


def test_null_tokenizer_ends_documents_with_the_id_after_its_vocabulary():
    tokenizer = build("NullTokenizer", vocab_size=100)
    assert (tokenizer.eod, tokenizer.vocab_size) == (100, 101)
    assert tokenizer.detokenize(tokenizer.tokenize(" 7  99\n0")) == "7 99 0"


@pytest.mark.parametrize(("text", "cause"), [("1 101", "101 does not fit"), ("1 -1", "'-1'"), ("a b", "'a'")])
def test_null_tokenizer_refuses_what_is_not_one_of_its_ids(text, cause):
    with pytest.raises(UsageError, match=cause):
        build("NullTokenizer", vocab_size=100).tokenize(text)


@pytest.mark.parametrize(
    ("kind", "given", "cause"),
    [
        ("BertWordPieceCase", {}, "--tokenizer-type BertWordPieceCase is not supported"),
        ("NullTokenizer", {}, "needs --vocab-size"),
        ("HFTokenizer", {}, "needs --tokenizer-model"),
        ("HFTokenizer", {"tokenizer_model": "/no/such/folder"}, "--tokenizer-model /no/such/folder"),
        ("GPT2BPETokenizer", {"vocab_file": __file__}, "needs --merge-file"),
        ("GPT2BPETokenizer", {"vocab_file": "absent.json"}, "--vocab-file absent.json is not a file"),
        ("GPT2BPETokenizer", {"vocab_file": __file__, "merge_file": __file__}, "are not a vocab.json"),
        ("SentencePieceTokenizer", {"tokenizer_model": __file__}, "is not a SentencePiece model"),
        ("ByteTokenizer", {"vocab_extra_ids": 3}, "--vocab-extra-ids 3"),
    ],
)
def test_a_missing_or_wrong_option_is_named(kind, given, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        build(kind, **given)
