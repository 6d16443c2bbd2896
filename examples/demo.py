"""Trains a small Llama on Python's own documentation over two Ulysses ranks, then lets it write.

usage: python examples/demo.py FOLDER
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch

import megatron
from megatron.data.tokenizer import build_tokenizer
from megatron.run_config import TokenizerConfig

ROOT = Path(__file__).resolve().parents[1]
TRAINING = """
    --num-layers 2 --hidden-size 128 --num-attention-heads 4 --num-key-value-heads 2
    --normalization rmsnorm --swiglu --disable-bias-linear --use-rotary-position-embeddings
    --seq-length 128 --max-position-embeddings 128 --attention-dropout 0 --hidden-dropout 0
    --micro-batch-size 12 --train-iters 500 --lr 3e-3 --min-lr 3e-4 --lr-warmup-iters 30 --lr-decay-style cosine
    --init-method-std 0.06 --adam-beta2 0.95 --tokenizer-type ByteTokenizer --split 95,5,0 --num-workers 0
    --log-interval 50 --eval-interval 250 --eval-iters 4 --ds-sequence-parallel-size 2
"""


def run(*words: str | Path) -> None:
    print(f"\n$ python {shlex.join(map(str, words))}", flush=True)
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    subprocess.run([sys.executable, *words], check=True, env=environment)


def write_corpus(path: Path) -> None:
    """One document for each of the topics that `help()` shows, without the indentation that would swamp the words."""
    documents = ("\n".join(" ".join(line.split()) for line in text.splitlines()) for text in topics.values())
    path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))


@torch.no_grad()
def sample(checkpoints: Path, prompt: str, tokens: int) -> str:
    """The prompt is read once. After that the model sees one new token and its cache."""
    model = megatron.from_pretrained(checkpoints)
    tokenizer = build_tokenizer(TokenizerConfig(tokenizer_type="ByteTokenizer"))
    generator = torch.Generator().manual_seed(0)
    ids = tokenizer.tokenize(prompt)
    new, past = torch.tensor([ids]), None
    for _ in range(tokens):
        logits, past = model(new, layer_past=past, get_present=True)
        new = torch.multinomial((logits[:, -1] / 0.5).softmax(-1), 1, generator=generator)
        ids.append(int(new))
    return tokenizer.detokenize(ids)


def main(parent: Path) -> None:
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(os.path.relpath(tempfile.mkdtemp(prefix="run-", dir=parent)))
    write_corpus(folder / "docs.jsonl")
    preprocess, pretrain = (os.path.relpath(ROOT / name) for name in ("tools/preprocess_data.py", "pretrain_gpt.py"))
    files: list[str | Path] = ["--input", folder / "docs.jsonl", "--output-prefix", folder / "docs"]
    run(preprocess, *files, "--tokenizer-type", "ByteTokenizer", "--append-eod", "--workers", "1")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    files = ["--data-path", folder / "docs_text_document", "--save", folder / "checkpoints"]
    run(*launcher, pretrain, *TRAINING.split(), *files)
    print("\nSamples, written through the key/value cache:")
    for prompt in ("The return value of ", "If an exception ", "A class "):
        print(f"\n{sample(folder / 'checkpoints', prompt, 128 - len(prompt))}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
