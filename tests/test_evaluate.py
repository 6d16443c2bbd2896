"""`evaluate` against transformers, in one process and in several layouts."""

import contextlib
import gzip
import io
import json
import random
import re
import shutil
from unittest import mock

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

from megatron.cli import evaluate, preprocess
from megatron.cli.work import evaluate as work
from megatron.config.run import TokenizerConfig
from megatron.data.tokenizer import build_tokenizer
from megatron.errors import UsageError
from megatron.evaluation import plot, results
from megatron.evaluation.passkey import Passkeys, Trial
from tests.checkpointing.sources import convert, edit_json, load_hf, make_hf
from tests.ranks import on_ranks

BYTES = TokenizerConfig(tokenizer_type="ByteTokenizer")
KEYS = [str(key) for key in Passkeys(build_tokenizer(BYTES), 2, seed=1234).keys]
KEY_WORDS = [KEYS[0], KEYS[1][:3], KEYS[1][3:]]  # one key is one token, and the other is two
WORDS = ["<unk>", "<s>", "</s>", *KEY_WORDS, "The", "the", "passkey", "is", ".", "?", *"abcdefghijklmnopqrstuvwxyz"]
DOCUMENTS = [random.Random(size).choices(WORDS[6:], k=size) for size in (50, 5, 23, 22, 70)]
LOSS = "--seq-length 23 --position-buckets 5"
LENGTHS, DEPTHS = (47, 50, 53, 58, 61), (0, 0.6, 1)
PASSKEY = f"--passkey-trials 2 --passkey-lengths {' '.join(map(str, LENGTHS))} --passkey-depths 0 0.6 1"
FPDT = "--ds-sequence-parallel-fpdt --ds-sequence-parallel-fpdt-chunk-size"
YARN = "--rope-scaling yarn --rope-scaling-factor 4 --rope-original-max-position-embeddings 16"
YARN += " --rotary-position-embeddings-theta 50"


def make_model(folder, variant="llama", **changes):
    """Its likeliest word is nearly always part of a key, so that chance makes some trials right."""
    torch.manual_seed(0)
    changes = {"vocab_size": len(WORDS), "max_position_embeddings": 64, "tie_word_embeddings": False} | changes
    model = make_hf(folder, variant, **changes)
    with torch.no_grad():
        model.lm_head.weight[[WORDS.index(word) for word in WORDS if word not in KEY_WORDS]] *= 0.05
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    pattern = tokenizers.Regex(rf"{KEYS[0]}|\d{{1,3}}|\w+|\S")
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(pattern, "removed", invert=True)
    words.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    transformers.TokenizersBackend(tokenizer_object=words, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "held_out.jsonl"
    path.write_text("".join(json.dumps({"text": " ".join(document)}) + "\n" for document in DOCUMENTS))
    return path


def run(flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        evaluate.main(flags.split())
    return output.getvalue()


def measured(folder, flags, ranks=1):
    path = folder / "found" / "results.json"
    flags = f"{flags} --output {path}"
    printed = on_ranks(ranks, run, flags) if ranks > 1 else [run(flags)]
    assert printed[0] and not any(printed[1:])
    return json.loads(path.read_text())


def ids(words):
    return [WORDS.index(word) for word in words]


def unpacked_windows():
    first, _, third, _, fifth = map(ids, DOCUMENTS)
    return [[1, *part] for part in (first[:23], first[23:46], third, fifth[:23], fifth[23:46], fifth[46:69])]


@torch.no_grad()
def assert_loss(found, model, windows):
    tokens = torch.tensor(windows)
    losses = F.cross_entropy(model(tokens[:, :-1]).logits.transpose(1, 2), tokens[:, 1:], reduction="none")
    expected = [
        {"first": first, "last": last, "tokens": part.numel(), "loss": pytest.approx(part.mean().item(), abs=1e-5)}
        for first, last in ((0, 4), (5, 9), (10, 14), (15, 18), (19, 22))
        for part in [losses[:, first : last + 1]]
    ]
    assert found["loss"]["buckets"] == expected
    assert found["loss"]["mean"] == pytest.approx(losses.mean().item(), abs=1e-5)


@torch.no_grad()
def decoded_cells(folder, model):
    """Greedy decoding a token at a time, and the loss of each of the key's tokens from a pass of its own."""
    tokenizer = build_tokenizer(TokenizerConfig(tokenizer_type="HFTokenizer", tokenizer_model=str(folder)))
    passkeys, cells = Passkeys(tokenizer, 2, seed=1234), []
    for length in LENGTHS:
        for depth in DEPTHS:
            right = loss = 0
            for key, answer in zip(KEYS, (ids(KEY_WORDS[:1]), ids(KEY_WORDS[1:])), strict=True):
                prompt = passkeys.tokens(Trial(length, depth, int(key)))[: -len(answer)]
                decoded = []
                for place, token in enumerate(answer):
                    decoded.append(int(model(torch.tensor([prompt + decoded])).logits[0, -1].argmax()))
                    loss -= model(torch.tensor([prompt + answer[:place]])).logits[0, -1].log_softmax(0)[token].item()
                right += decoded == answer
            key_loss = pytest.approx(loss / 2, abs=2e-5)
            cells.append({"length": length, "depth": depth, "trials": 2, "right": right, "key_loss": key_loss})
    return cells


@pytest.fixture(scope="module")
def llama_cells(llama):
    cells = decoded_cells(llama, load_hf(llama))
    assert len({cell["right"] for cell in cells}) > 1
    return cells


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ""),
        (1, f"{FPDT} 13 --ds-sequence-parallel-fpdt-offloading --micro-batch-size 4"),
        (2, "--tensor-model-parallel-size 2"),
        (2, "--micro-batch-size 4"),
        (4, "--pipeline-model-parallel-size 2 --ds-sequence-parallel-size 2 --micro-batch-size 3"),
        # At a length of 47, the last chunk has one token, so a key's tokens lie in two chunks and on two ranks.
        (4, f"--tensor-model-parallel-size 2 --sequence-parallel --ds-sequence-parallel-size 2 {FPDT} 9"),
    ],
)
def test_every_layout_gives_transformers_losses_and_greedy_keys(llama, llama_cells, text, tmp_path, ranks, layout):
    found = measured(tmp_path, f"--load {llama} --data-path {text} {LOSS} {PASSKEY} {layout}", ranks)
    assert_loss(found, load_hf(llama), unpacked_windows())
    assert (found["loss"]["documents_read"], found["loss"]["documents_skipped"]) == (5, 2)
    assert found["passkey"]["cells"] == llama_cells


def test_a_rotary_flag_gives_the_model_whose_config_says_so(llama, text, tmp_path):
    found = measured(tmp_path, f"--load {llama} --data-path {text} {LOSS} --no-passkey {YARN}")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 50.0}
    assert_loss(found, transformers.LlamaForCausalLM.from_pretrained(llama, rope_parameters=yarn), unpacked_windows())
    assert found["rotary"]["rope_scaling"] == "yarn" and found["passkey"] is None


def test_a_scaling_without_a_factor_reaches_the_longest_prompt_and_no_scaling_gets_a_warning(llama, tmp_path, capsys):
    flags = f"--load {llama} --passkey-lengths 50 96 --passkey-trials 1 --passkey-depths 0"
    assert measured(tmp_path, f"{flags} --rope-scaling linear")["rotary"]["rope_scaling_factor"] == 96 / 64
    assert "warning" not in capsys.readouterr().err
    assert measured(tmp_path, flags)["rotary"] == {}
    assert "96 tokens are more than the model's own 64" in capsys.readouterr().err


def test_a_key_across_longropes_original_length_is_scored_as_it_is_decoded(llama, tmp_path):
    """At a length of 50, the second key's first token follows 48 tokens, and its second follows 49."""
    flags = "--rope-scaling longrope --rope-scaling-factor 2 --rope-original-max-position-embeddings 48"
    flags += " --rope-short-factors 1 1 2 2 --rope-long-factors 3 4 5 6"
    rotary = {"rope_type": "longrope", "factor": 2.0, "original_max_position_embeddings": 48, "rope_theta": 10000.0}
    rotary |= {"short_factor": [1.0, 1.0, 2.0, 2.0], "long_factor": [3.0, 4.0, 5.0, 6.0]}
    model = transformers.LlamaForCausalLM.from_pretrained(llama, rope_parameters=rotary)
    assert measured(tmp_path, f"--load {llama} {PASSKEY} {flags}")["passkey"]["cells"] == decoded_cells(llama, model)


def test_learned_positions_bound_the_lengths_and_a_native_checkpoint_brings_its_tokenizer(text, tmp_path):
    gpt2 = make_model(tmp_path / "gpt2", "gpt2", max_position_embeddings=128)
    native = convert(gpt2, tmp_path / "native", "native")
    found = measured(tmp_path, f"--load {native} --data-path {text} {LOSS} {PASSKEY}")
    assert_loss(found, load_hf(gpt2), unpacked_windows())
    assert found["passkey"]["cells"] == decoded_cells(gpt2, load_hf(gpt2))
    defaults = measured(tmp_path, f"--load {native} --passkey-trials 2")["passkey"]["cells"]
    assert [cell["length"] for cell in defaults] == [64] * 5 + [128] * 5
    for flag in ("--passkey-lengths", "--seq-length"):
        assert_refused(f"--load {native} --passkey-trials 2 {flag} 129", f"{flag} 129 is more than the model's 128")
    assert_refused(f"--load {native} --rotary-base 5", "needs rotary positions")


def test_the_default_length_of_a_long_model_is_bounded(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "long")
    edit_json(folder / "config.json", max_position_embeddings=131072)
    cells = measured(tmp_path, f"--load {folder} --passkey-trials 1 --passkey-depths 1")["passkey"]["cells"]
    assert [cell["length"] for cell in cells] == [1024, 2048, 4096, 8192]


def test_bf16_is_used_and_stays_close(llama, text, tmp_path):
    flags = f"--load {llama} --data-path {text} {LOSS} {PASSKEY}"
    half, full = (measured(tmp_path, f"{flags} {precision}")["loss"]["mean"] for precision in ("--bf16", ""))
    assert half != full and half == pytest.approx(full, abs=0.02)


def test_text_files_and_indexed_datasets_give_the_same_windows_and_packing_joins_documents(llama, text, tmp_path):
    model, flags = load_hf(llama), f"--load {llama} {LOSS} --no-passkey --data-path"
    for number, document in enumerate(DOCUMENTS):
        (tmp_path / f"{number}.txt.gz").write_bytes(gzip.compress("\r\n".join(document).encode("utf-8-sig")))
    assert_loss(measured(tmp_path, f"{flags} {tmp_path}/*.txt.gz"), model, unpacked_windows())

    options = f"--input {text} --output-prefix {tmp_path}/c --tokenizer-type HFTokenizer --tokenizer-model {llama}"
    preprocess.main([*options.split(), "--append-eod", "--workers", "1"])
    indexed = tmp_path / "c_text_document"
    assert_loss(measured(tmp_path, f"{flags} {indexed} --max-windows 3"), model, unpacked_windows()[:3])
    assert_loss(measured(tmp_path, f"{flags} {indexed} --split 4,1"), model, unpacked_windows()[3:])

    stream = [token for document in DOCUMENTS for token in (1, *ids(document), 2)][1:]
    packed = [[1, *stream[start : start + 23]] for start in range(0, len(stream) - 22, 23)]
    for source in (text, indexed):
        assert_loss(measured(tmp_path, f"{flags} {source} --pack-documents"), model, packed)
    assert_refused(f"{flags} {indexed} --parse-special-tokens", "tokenized already")


@pytest.mark.parametrize("length", [150, 151, 1000])
def test_a_prompt_has_its_length_exactly_and_its_key_at_its_depth(length):
    passkeys = Passkeys(build_tokenizer(BYTES), 3, seed=5)
    assert passkeys.keys == Passkeys(build_tokenizer(BYTES), 3, seed=5).keys != list(map(int, KEYS))
    for trial in passkeys.trials([length], [0, 0.3, 1])[0]:
        prompt = bytes(passkeys.tokens(trial)).decode()
        needle = f" The passkey is {trial.key}. Note it well. The passkey is {trial.key}."
        pattern = rf"These .*? mind\.(.*){re.escape(needle)}(.*) Now recall the number\. The passkey is {trial.key}"
        before, after = re.fullmatch(pattern, prompt).groups()
        assert len(prompt) == length and not re.search(r"\d", before + after)
        assert 0 <= trial.depth * len(before + after) - len(before) < len(" The tide comes in and goes out.")


def test_a_prompt_starts_with_the_tokenizers_own_first_token_and_leaves_out_its_last(llama, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    around = tokenizers.processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.backend_tokenizer.post_processor = around
    tokenizer.save_pretrained(tmp_path)
    config = TokenizerConfig(tokenizer_type="HFTokenizer", tokenizer_model=str(tmp_path))
    assert build_tokenizer(config).tokenize("a") == ids(["<s>", "a", "</s>"])
    tokens = Passkeys(build_tokenizer(config), 2, seed=1234).tokens(Trial(60, 0.5, int(KEYS[1])))
    assert tokens[0] == 1 and not {1, 2} & set(tokens[1:])
    assert tokens[-5:] == ids(["The", "passkey", "is", *KEY_WORDS[1:]])


def test_the_table_and_the_plot_show_what_the_json_holds(llama, text, tmp_path):
    flags = f"--load {llama} --data-path {text} {LOSS} {PASSKEY}"
    before, after = tmp_path / "before.json", tmp_path / "after.json"
    table = " ".join(run(f"{flags} --output {before} --label $before_$").split())
    found = json.loads(before.read_text())
    for bucket in found["loss"]["buckets"]:
        assert "{first}-{last} {tokens} {loss:.4f}".format(**bucket) in table
    assert (
        "47 " + " ".join("{right}/2 ({key_loss:.2f})".format(**cell) for cell in found["passkey"]["cells"][:3]) in table
    )

    run(f"{flags} {YARN} --output {after} --label after --compare {before} --plot {tmp_path}/both.svg")
    assert all(label in (tmp_path / "both.svg").read_text() for label in ("$before_$", "after"))
    losses, first_grid, _ = plot.draw([results.read_json(before), results.read_json(after)]).axes
    assert list(losses.lines[0].get_ydata()) == [bucket["loss"] for bucket in found["loss"]["buckets"]]
    shares = first_grid.images[0].get_array().T.flatten().tolist()
    assert shares == [cell["right"] / 2 for cell in found["passkey"]["cells"]]


def assert_refused(flags, message):
    with mock.patch.object(work, "load_model") as load, pytest.raises(UsageError, match=re.escape(message)):
        run(flags)
    assert not load.called


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--zero-stage 3 --lr 1", "no use for --lr, --zero-stage"),
        ("--no-passkey", "nothing to measure"),
        ("--pack-documents", "--pack-documents has no effect without --data-path"),
        ("--data-path {text} --no-passkey --passkey-trials 2", "--passkey-trials has no effect with --no-passkey"),
        ("--ds-sequence-parallel-fpdt-chunk-size 8", "no effect without --ds-sequence-parallel-fpdt"),
        ("--rope-beta-fast 8", "read only by --rope-scaling yarn"),
        ("--passkey-trials 0", "must be positive"),
        ("--passkey-depths 50", "from 0 to 1, not 50"),
        ("--passkey-trials 2 --passkey-lengths 20", "so 20 is too short"),
        ("--passkey-trials 3", "cannot spell the passkey"),
        ("--tokenizer-type NullTokenizer --vocab-size 9", "add --no-passkey"),
        ("--no-passkey --data-path {text} --seq-length 80", "the longest document of --data-path has 71"),
        ("--no-passkey --data-path {text} --seq-length 800 --pack-documents", "has 180 in all"),
        ("--no-passkey --data-path {text} --json-key body", "line 1: there is no key 'body'"),
        ("--no-passkey --data-path {text} --split 9,1", "--split divides an indexed dataset"),
        ("--no-passkey --data-path {text}.missing", "does not exist"),
        ("--no-passkey --data-path {corpus} --seq-length 8", "but the model has 38 words"),
        ("--no-passkey --data-path {corpus} --json-key body", "--json-key is for files"),
        ("--plot a.gif", "must end in .png"),
        ("--output {text}/a.json", "cannot write --output"),
        ("--output {text.parent}", "cannot write --output"),
        ("--data-path {text} --output {text}", "would overwrite"),
        ("--compare {text}", "add --plot"),
        ("--compare {text} --plot {text.parent}/a.png", "holds no results"),
    ],
)
def test_bad_input_is_refused_before_the_weights_are_read(llama, text, corpus, flags, message):
    assert_refused(f"--load {llama} {flags.format(text=text, corpus=corpus)}", message)


def test_a_plot_without_matplotlib_is_refused_at_the_start(llama, tmp_path):
    with mock.patch.dict("sys.modules", matplotlib=None):
        assert_refused(f"--load {llama} --plot {tmp_path}/a.png", "pip install matplotlib")


def test_a_loss_that_is_not_finite_is_an_error(llama, tmp_path):
    folder, model = shutil.copytree(llama, tmp_path / "diverged"), load_hf(llama)
    torch.nn.init.constant_(model.model.norm.weight, torch.nan)
    model.save_pretrained(folder)
    with pytest.raises(UsageError, match="not finite at 47 tokens"):
        run(f"--load {folder} {PASSKEY}")


def test_a_megatron_deepspeed_checkpoint_is_evaluated_with_the_tokenizer_that_the_flags_name(llama, text, tmp_path):
    folder = convert(llama, tmp_path / "upstream", "megatron")
    flags = f"--load {folder} --tokenizer-type HFTokenizer --tokenizer-model {llama} --data-path {text} --no-passkey"
    assert_loss(measured(tmp_path, f"{flags} {LOSS}"), load_hf(llama), unpacked_windows())
