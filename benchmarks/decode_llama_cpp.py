"""Decoding and reading a prompt beside llama.cpp at its fastest settings, on the CPU, at batch 1.

usage: python benchmarks/decode_llama_cpp.py [--model NAME] [--dtypes fp32 bf16] [--work decode prompt] [--rounds 5]

It needs the `llama-cpp` extra; docs/inference.md says how to build that. Each time is that of a whole greedy
generation: `--tokens` after a prompt of one token, or one token after a prompt of `--prompt`.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp_peer
import torch
import transformers
from common import bandwidth_ceiling, matmul_ceiling, print_table, race, ratio_cell

import megatron

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
CPU = torch.device("cpu")
# Of the logits' norm. Even with fp32 weights, llama.cpp may keep its cache in fp16.
TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.1}


def prompt_flops(config: Any, layer_weights: int, tokens: int) -> int:
    """Causal attention counts as half the square, and only the last token has logits."""
    attention = 2 * tokens**2 * config.num_attention_heads * config.head_dim * config.num_hidden_layers
    return 2 * tokens * layer_weights + attention + 2 * config.vocab_size * config.hidden_size


def compare(ours: Any, theirs: Any, work: str, args: argparse.Namespace) -> dict[str, str]:
    prompt, tokens = (1, args.tokens) if work == "decode" else (args.prompt, 1)
    ids = torch.randint(1000, (1, prompt))
    our_call = partial(ours.generate, ids, do_sample=False, pad_token_id=0, eos_token_id=None)
    sessions = llama_cpp_peer.sessions(theirs, ours.dtype, prompt, tokens)

    # A near tie would send the texts apart, so llama.cpp is given our tokens.
    result = our_call(max_new_tokens=min(tokens, 8), output_logits=True, return_dict_in_generate=True)
    logits = torch.cat(result.logits)
    for name, session in sessions.items():
        expected = session.logits(ids[0].tolist(), result.sequences[0, prompt:-1].tolist())
        error = (logits - expected).norm() / expected.norm()
        if not error < TOLERANCES[ours.dtype]:
            raise SystemExit(f"the logits differ by {error:.1%} from llama.cpp's with {name}")

    peers = {name: partial(session.generate, ids[0].tolist(), tokens) for name, session in sessions.items()}
    our_seconds, their_seconds = race(partial(our_call, max_new_tokens=tokens), peers, args.rounds)
    best = min(their_seconds, key=lambda name: statistics.median(their_seconds[name]))
    seconds, count = statistics.median(our_seconds), max(prompt, tokens)
    layer_weights = sum(weight.numel() for weight in ours.base_model.body.gpt.encoder.parameters())
    if work == "decode":
        read, ceiling = (layer_weights + ours.lm_head.weight.numel()) * ours.dtype.itemsize, bandwidth_ceiling(CPU)
        share = f"{tokens * read / seconds / ceiling:.0%} of {ceiling / 1e9:,.0f} GB/s"
    else:
        ceiling = matmul_ceiling(ours.dtype, CPU)
        share = f"{prompt_flops(ours.config, layer_weights, prompt) / seconds / ceiling:.0%}"
        share += f" of {ceiling / 1e9:,.0f} GFLOP/s"
    return {
        "Work": f"decode {tokens} tokens" if work == "decode" else f"read a prompt of {prompt}",
        "Lockstep, tokens/s": f"{count / seconds:,.1f}",
        "llama.cpp": f"{count / statistics.median(their_seconds[best]):,.1f}",
        "Ratio (range)": ratio_cell(our_seconds, their_seconds[best]),
        "Share of the ceiling": share,
        "llama.cpp's fastest settings": best,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--work", nargs="+", choices=["decode", "prompt"], default=["decode", "prompt"])
    for name, default in (("prompt", 512), ("tokens", 128), ("rounds", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    rows = []
    for name in args.dtypes:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[name])
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            llama_cpp_peer.write_gguf(model, path)
            theirs, ours = llama_cpp_peer.load(path), megatron.init_inference(model)
            rows += [{"Precision": name} | compare(ours, theirs, work, args) for work in args.work]
    print_table(rows)


if __name__ == "__main__":
    main()
