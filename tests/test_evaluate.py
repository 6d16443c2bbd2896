"""`evaluate` against transformers, in one process and in several layouts."""

import contextlib
import io
import json
import random

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

from megatron.cli import evaluate
from megatron.config.run import TokenizerConfig
from megatron.data.tokenizer import build_tokenizer
from megatron.evaluation.passkey import Passkeys, Trial
from tests.checkpointing.sources import load_hf, make_hf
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
def assert_loss(found, model, windows, tolerance=1e-5):
    tokens = torch.tensor(windows)
    losses = F.cross_entropy(model(tokens[:, :-1]).logits.transpose(1, 2), tokens[:, 1:], reduction="none")
    expected = [
        {"first": first, "last": last, "tokens": part.numel(), "loss": pytest.approx(part.mean().item(), abs=tolerance)}
        for first, last in ((0, 4), (5, 9), (10, 14), (15, 18), (19, 22))
        for part in [losses[:, first : last + 1]]
    ]
    assert found["loss"]["buckets"] == expected
    assert found["loss"]["mean"] == pytest.approx(losses.mean().item(), abs=tolerance)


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
