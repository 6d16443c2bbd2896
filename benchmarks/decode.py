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
from common import Shape, bandwidth_ceiling, our_config, peer_model, print_table, ratio_cell, take_turns

import megatron
from megatron.parallel import launch


def load(name: str, device: torch.device) -> Any:
    if name in Shape.NAMED:
        with device:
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
    calls = [partial(model.generate, ids, max_new_tokens=args.tokens, **settings) for model in (ours, peer)]
    one, other = (call(output_logits=True, return_dict_in_generate=True) for call in calls)  # the warm-up
    if device.type == "cuda":  # in bf16 a near tie sends the texts apart, so only the first decoded logits are compared
        torch.testing.assert_close(one.logits[1], other.logits[1], rtol=0, atol=0.05 * other.logits[1].abs().max())
    elif not torch.equal(one.sequences, other.sequences):
        raise SystemExit(f"the two sides wrote different tokens with {name}")

    ceiling, seconds = bandwidth_ceiling(device), take_turns(calls, args.rounds)
    speeds = [args.batch * args.tokens / statistics.median(side) for side in seconds]
    # A step reads each matrix once, but only one row of a table that is not also the output layer.
    tables = [module.weight for module in peer.modules() if isinstance(module, torch.nn.Embedding)]
    read = sum(p.nbytes for p in peer.parameters() if p is peer.lm_head.weight or all(p is not t for t in tables))
    return {
        "Model": name.rpartition("/")[2],
        "Batch": str(args.batch),
        "Lockstep, tokens/s": f"{speeds[0]:,.1f}",
        "transformers": f"{speeds[1]:,.1f}",
        "Ratio (range)": ratio_cell(*seconds),
        "Share of bandwidth": f"{speeds[0] / args.batch * read / ceiling:.0%} of {ceiling / 1e9:,.0f} GB/s",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
    for name, default in (("batch", 1), ("prompt", 32), ("tokens", 64), ("rounds", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    print_table([compare(name, args) for name in args.models])


if __name__ == "__main__":
    main()
