"""Greedy decoding beside transformers: the same `generate` call on the same model, injected and plain.

usage: python benchmarks/decode.py [--models NAME ...] [--batch 1] [--prompt 32] [--tokens 64] [--rounds 5]

A name is a model on the hub, or one of common.py's sizes for a Llama with random weights.
"""

import argparse
import copy
import statistics
from functools import partial
from typing import Any

import torch
import transformers
from common import (
    Shape,
    bandwidth_ceiling,
    fastest_peer,
    our_config,
    peer_model,
    print_table,
    ratio_cell,
    take_turns,
    warm_up,
)

import megatron
from megatron.parallel import launch


def load(name: str, device: torch.device) -> Any:
    if name in Shape.NAMED:
        return peer_model(our_config("llama", Shape.NAMED[name], 8192, recompute=False, bf16=device.type == "cuda"))
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    # A copy, because weights that are mapped from GPT-2's file are misaligned, which slows transformers down.
    return copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)).to(device)


def compare(name: str, args: argparse.Namespace) -> dict[str, str]:
    device = launch.local_device()
    peer = load(name, device).eval()
    ours = megatron.init_inference(copy.deepcopy(peer))
    ids = torch.randint(1000, (args.batch, args.prompt), device=device)
    settings = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    settings["max_new_tokens"] = args.tokens
    our_call, peers = partial(ours.generate, ids, **settings), {"eager": partial(peer.generate, ids, **settings)}
    if args.compile_peer:  # on a GPU, a static cache makes `generate` compile its step and replay it as a graph
        peers["compiled"] = partial(peer.generate, ids, cache_implementation="static", **settings)
    with_logits = {"output_logits": True, "return_dict_in_generate": True}
    one, expected = our_call(**with_logits), warm_up(peers, **with_logits)
    for other in expected.values():
        if device.type == "cuda":  # in bf16 a near tie sends the texts apart, so only the first decoded logits count
            torch.testing.assert_close(one.logits[1], other.logits[1], rtol=0, atol=0.05 * other.logits[1].abs().max())
        elif not torch.equal(one.sequences, other.sequences):
            raise SystemExit(f"the two sides wrote different tokens with {name}")

    ceiling = bandwidth_ceiling(device)
    our_seconds, *their_seconds = take_turns([our_call, *(peers[way] for way in expected)], args.rounds)
    peer_seconds, peer_cell = fastest_peer(dict(zip(expected, their_seconds, strict=True)), args.batch * args.tokens)
    speed = args.batch * args.tokens / statistics.median(our_seconds)
    # A step reads each matrix once, but only one row of a table that is not also the output layer.
    tables = [module.weight for module in peer.modules() if isinstance(module, torch.nn.Embedding)]
    read = sum(p.nbytes for p in peer.parameters() if p is peer.lm_head.weight or all(p is not t for t in tables))
    return {
        "Model": name.rpartition("/")[2],
        "Batch": str(args.batch),
        "Lockstep, tokens/s": f"{speed:,.1f}",
        "transformers": peer_cell,
        "Ratio (range)": ratio_cell(our_seconds, peer_seconds),
        "Share of bandwidth": f"{speed / args.batch * read / ceiling:.0%} of {ceiling / 1e9:,.0f} GB/s",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
    for name, default in (("batch", 1), ("prompt", 32), ("tokens", 64), ("rounds", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--compile-peer", action="store_true", help="run transformers compiled too; the faster counts")
    args = parser.parse_args()
    torch.manual_seed(0)
    print_table([compare(name, args) for name in args.models])


if __name__ == "__main__":
    main()
