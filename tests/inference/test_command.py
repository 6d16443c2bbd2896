import contextlib
import gzip
import io
import json
import re
import time
from datetime import timedelta
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import megatron
from megatron.cli import generate
from megatron.cli.work import generate as work
from megatron.data.tokenizer import ByteTokenizer
from megatron.errors import UsageError
from megatron.inference.completion import Transcript
from megatron.inference.typed_prompts import typed_prompts
from megatron.parallel import launch
from megatron.parallel.group import Group
from tests.checkpointing.sources import make_hf, make_tokenizer
from tests.inference.models import NEWER_FAMILIES
from tests.ranks import on_ranks
from tests.training import runs

PROMPTS = ["5 6 7", "9", "1 2 3 4 5 6 7 8"]


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    """Rotary with LayerNorm and grouped heads, which no transformers class describes."""
    folder = tmp_path_factory.mktemp("trained")
    runs.pretrain(1, corpus, runs.MODELS["gpt"], runs.ADAM, f"--use-rotary-position-embeddings --save {folder}")
    return folder


def run(*words, typed=b""):
    stdin = io.TextIOWrapper(io.BytesIO(typed))
    with contextlib.redirect_stdout(io.StringIO()) as output, mock.patch("sys.stdin", stdin):
        generate.main([str(word) for word in words])
    return output.getvalue()


@cache
def recomputed(folder, prompt, tokens=6):
    model, ids = megatron.from_pretrained(folder), [int(word) for word in prompt.split()]
    while tokens and (token := int(model(torch.tensor([ids]))[0][0, -1].argmax())) != 100:
        ids, tokens = [*ids, token], tokens - 1
    return " ".join(map(str, ids)) + "\n\n"


@pytest.mark.parametrize("tp", [1, 2])
def test_batched_text_from_chunked_prompts_equals_full_recomputation(trained, tp, tmp_path):
    words = [word for prompt in PROMPTS for word in ("--prompt", prompt)]
    words += ["--greedy", "--out-seq-length", 6, "--micro-batch-size", 2, "--prompt-chunk-size", 2, "--num-layers", 2]
    words += ["--load", trained, "--tensor-model-parallel-size", tp, "--sample-output-file", tmp_path / "out"]
    expected = "".join(recomputed(trained, prompt) for prompt in PROMPTS)
    assert on_ranks(tp, run, *words) == [expected, ""][:tp]
    lines = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert "".join(f"{line['prompt']}{line['text']}\n\n" for line in lines) == expected


@pytest.mark.parametrize("variant", [*NEWER_FAMILIES, "phi3, longrope"])
def test_a_checkpoint_of_a_newer_family_gives_transformers_text(variant, tmp_path):
    torch.manual_seed(0)
    peer = make_hf(tmp_path, variant, eos_token_id=100)
    rows = [[int(word) for word in prompt.split()] for prompt in PROMPTS]
    ids = torch.tensor([[0] * (8 - len(row)) + row for row in rows])
    texts = peer.generate(ids, attention_mask=ids != 0, max_new_tokens=4, pad_token_id=100)[:, 8:].tolist()
    expected = "".join(
        " ".join(str(token) for token in row + text if token != 100) + "\n\n"
        for row, text in zip(rows, texts, strict=True)
    )
    words = [word for prompt in PROMPTS for word in ("--prompt", prompt)]
    words += ["--load", tmp_path, "--tokenizer-type", "NullTokenizer", "--vocab-size", 100]
    words += ["--greedy", "--max-new-tokens", 4, "--prompt-chunk-size", 5]
    assert run(*words) == expected
    assert on_ranks(2, run, *words, "--tensor-model-parallel-size", 2) == [expected, ""]


def test_a_tokenizer_may_have_special_tokens_that_the_model_has_no_rows_for(tmp_path):
    """As that of the published Gemma 3 text models has."""
    make_hf(tmp_path)
    make_tokenizer(tmp_path)
    words = "--load", tmp_path, "--prompt", "w5 w6", "--greedy", "--max-new-tokens", 3
    expected = run(*words)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image_soft_token>"]})
    tokenizer.save_pretrained(tmp_path)
    assert run(*words) == expected
    tokenizer.add_tokens(["lockstep"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="has 103 words, but the model 101"):
        run(*words)


def test_prompts_are_read_as_people_save_or_type_them_and_a_seed_decides_the_samples(trained, tmp_path):
    untidy = b"\xef\xbb\xbf" + "\r\n\r\n".join(PROMPTS).encode()
    (tmp_path / "prompts.gz").write_bytes(gzip.compress(untidy))
    words = "--load", trained, "--max-new-tokens", 6
    expected = "".join(recomputed(trained, prompt) for prompt in PROMPTS)
    assert run(*words, "--greedy", "--sample-input-file", tmp_path / "prompts.gz") == expected
    assert run(*words, "--greedy", typed=untidy) == expected
    first, again, other = (run(*words, "--num-samples", 2, "--top_p", 0.9, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--temperature 0", "--greedy"),
        ("--num-layers 3", "num_layers is 2"),
        ("--no-rope-freq 2", "unrotated_layers is"),
        ("--tokenizer-type ByteTokenizer", "257 words"),
        ("--sample-input-file absent.txt", "cannot read absent.txt"),
        ("--prompt 1 --sample-output-file absent/out", "cannot write"),
        ("--ds-sequence-parallel-fpdt", "--ds-sequence-parallel-fpdt"),
        ("--compile", "--compile is for training"),
        ("--distributed-timeout-minutes 0", "--distributed-timeout-minutes must be positive"),
    ],
)
def test_a_mistake_is_named(trained, words, message):
    with pytest.raises(UsageError, match=message):
        run("--load", trained, *words.split())


def test_it_ends_by_naming_the_kernels_that_ran(trained, capsys):
    run("--load", trained, "--prompt", "5 6 7", "--greedy", "--max-new-tokens", 3)
    last = capsys.readouterr().err.splitlines()[-1]
    assert re.match(r"> kernels that ran: attention: \S+.*; decode attention: (cpp|torch)", last)


def test_the_back_end_and_the_timeout_are_the_flags(trained, monkeypatch):
    monkeypatch.setattr(launch, "init_distributed", start := mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        run("--load", trained, "--distributed-backend", "gloo", "--distributed-timeout-minutes", 3)
    start.assert_called_once_with("gloo", 3)


def slow_typist(timeout, is_interrupted):
    """What a rank hears when the first one's user pauses for longer than the timeout and types, or soon gives up."""

    def lines():
        yield b"first\n"
        if is_interrupted:
            time.sleep(0.25 * timeout)  # the heartbeats have begun
            raise KeyboardInterrupt
        time.sleep(1.5 * timeout)
        yield b"second\n"

    dist.barrier()
    ranks, heard = Group.of(dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))), []
    with mock.patch("sys.stdin", mock.Mock(buffer=lines(), isatty=lambda: False)):
        try:
            for prompt in typed_prompts(ranks, timeout):
                heard.append(prompt)
        except (KeyboardInterrupt, RuntimeError):
            heard.append("failed")
    dist.destroy_process_group(ranks.handle)
    return heard


@pytest.mark.parametrize(("is_interrupted", "then"), [(False, "second"), (True, "failed")])
def test_ranks_outlast_a_pause_but_not_the_first_rank(is_interrupted, then):
    assert on_ranks(2, slow_typist, 2, is_interrupted) == [["first", then]] * 2


def test_the_first_row_streams_in_whole_characters_and_the_next_waits_its_turn():
    written = []
    transcript = Transcript(["a", "b"], ByteTokenizer(None), [256], written.append)
    shown = []
    for tokens in zip([*"é".encode(), 256, 256], b"wxyz", strict=True):
        transcript.put(torch.tensor(tokens))
        shown.append("".join(written))
    transcript.end()
    assert [*shown, "".join(written)] == ["a", "aé", "aé\n\nbwxy", "aé\n\nbwxyz", "aé\n\nbwxyz\n\n"]


def test_no_fused_kernels_reaches_the_model(trained):
    with mock.patch.object(work, "load_model", side_effect=work.load_model) as load:
        run("--load", trained, "--prompt", "5", "--max-new-tokens", 1, "--no-fused-kernels")
    assert load.call_args.kwargs["fused_kernels"] is False
