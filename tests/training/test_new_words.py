"""--finetune with a tokenizer that has gained words."""

import pytest
import torch
import transformers

import megatron
from megatron.config import ModelConfig
from megatron.parallel.slices import Slice
from megatron.training import new_words
from tests.checkpointing.sources import convert, load_hf, make_hf, make_tokenizer
from tests.checkpointing.test_megatron import GROUPED
from tests.checkpointing.upstream_format import write
from tests.models import assert_matches
from tests.training.runs import _refusal, assert_same_tensors, layout, saved_tensors, short
from tests.training.test_finetune import train

# So many that one TP rank holds old and new rows, and the other only new ones.
MORE_WORDS = "--tokenizer-type NullTokenizer --vocab-size 260 --make-vocab-size-divisible-by 8"
TABLES = ("word_embeddings.weight", "output_layer.weight")


def weights(root):
    return {name: tensor for (kind, name), tensor in saved_tensors(root).items() if kind == "weights"}


@pytest.mark.parametrize(
    ("source", "form", "flags"),
    [
        ("llama", "hf", layout(tp=2)),
        ("qwen2", "hf", layout(pp=2)),
        ("llama", "native", layout(zero=3)),
        (None, "upstream", layout(tp=2, zero=1)),
    ],
    ids=short,
)
def test_new_rows_are_the_mean_of_the_old_in_every_layout(source, form, flags, corpus, tmp_path):
    start = tmp_path / "in"
    if source:
        make_hf(start, source)
    else:
        write(start, GROUPED, "pipeline", tp=2, pp=2)
    native = convert(start, tmp_path / "native", "native")
    # Under warm-up the first update has a rate of zero.
    one_step = f"{MORE_WORDS} --load {native if form == 'native' else start} --finetune --exit-interval 1"
    train(1, corpus, one_step, f"--save {tmp_path}/one")
    result = train(2, corpus, one_step, flags, f"--save {tmp_path}/two")

    before, one, two = weights(native), weights(tmp_path / "one"), weights(tmp_path / "two")
    assert f"> the vocabulary grows from {len(before[TABLES[0]])} to 261 words" in result.output
    assert before.keys() == one.keys() == two.keys()
    for name, old in before.items():
        assert torch.equal(two[name], one[name]), name
        assert torch.equal(two[name][: len(old)], old), name
        if name in TABLES:
            assert_matches(two[name][len(old) :], old.double().mean(0).expand(261 - len(old), -1))


def test_a_grown_run_resumes_and_its_export_has_the_new_tokenizer(corpus, tmp_path):
    make_hf(tmp_path / "in", eos_token_id=[2, 5])
    make_tokenizer(tmp_path / "in")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "in")
    tokenizer.add_tokens(["lockstep"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    tokenizer.save_pretrained(tmp_path / "words")
    named = f"--tokenizer-type HFTokenizer --tokenizer-model {tmp_path}/words"
    train(1, corpus, named, f"--load {tmp_path}/in --finetune --save {tmp_path}/whole")
    train(1, corpus, named, f"--load {tmp_path}/in --finetune --save {tmp_path}/run --exit-interval 2")
    resumed = train(1, corpus, f"--load {tmp_path}/run --save {tmp_path}/run")
    assert "vocabulary grows" not in resumed.output
    assert_same_tensors(tmp_path / "run", tmp_path / "whole")

    output = convert(tmp_path / "run", tmp_path / "out", "hf")
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(output)("w7<tool>lockstep").input_ids])
    exported = load_hf(output)
    assert (ids.tolist(), exported.config.vocab_size, exported.config.eos_token_id) == ([[7, 102, 101]], 103, [2, 5])
    assert_matches(exported(ids).logits, megatron.from_pretrained(tmp_path / "run")(ids)[0])
    message = train(1, corpus, MORE_WORDS, f"--load {tmp_path}/run", run=_refusal)
    assert "vocab_size is 103 there but 261 here (from the tokenizer; --finetune adds rows" in message


def test_the_mean_is_taken_a_block_at_a_time_and_only_for_new_rows(monkeypatch):
    monkeypatch.setattr(new_words, "_BLOCK_VALUES", 7 * 8)
    table, spans = torch.randn(30, 8).bfloat16() + 3, []

    def read(part):
        spans.append(part.span)
        return table[part.span.start : part.span.stop]

    loaded = ModelConfig(num_layers=1, hidden_size=8, num_attention_heads=1, vocab_size=30)
    grown = new_words.with_new_words(read, loaded)
    assert torch.equal(grown(Slice(TABLES[0], (40, 8), 0, range(5))), table[:5])
    assert spans == [range(5)]
    rows = grown(Slice(TABLES[0], (40, 8), 0, range(28, 33)))
    assert torch.equal(rows, torch.cat([table[28:], table.double().mean(0).bfloat16().expand(3, -1)]))
    assert max(map(len, spans)) == 7
