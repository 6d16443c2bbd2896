"""The models, the timing and the tables that the benchmarks share."""

import copy
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from megatron.config import ModelConfig
from megatron.kernels.linear import linear
from megatron.parallel import launch
from megatron.parallel.slices import Reader, Slice

FAR_BEHIND = 1.25  # times the fastest way's seconds


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    key_value_heads: int  # for Llama
    llama_width: int
    words: int

    NAMED: ClassVar[dict[str, "Shape"]]


Shape.NAMED = {
    "tiny": Shape(1, 64, 4, 2, 128, 1024),
    "small": Shape(4, 256, 4, 4, 640, 8192),
    "124m": Shape(12, 768, 12, 12, 2048, 50257),
    "135m": Shape(30, 576, 9, 3, 1536, 49152),  # SmolLM2-135M
    "1b": Shape(16, 2048, 32, 8, 8192, 128256),
    "8b": Shape(32, 4096, 32, 8, 14336, 128256),
}


def our_config(family: str, shape: Shape, length: int, *, recompute: bool, **settings: Any) -> ModelConfig:
    """`family` is "gpt2", "llama", or "mixtral", which is the Llama with experts of its MLP's width in every layer."""
    if family == "mixtral":
        settings = {"num_experts": 8, "topk": 2, "expert_interval": 1, "moe_router_pre_softmax": False} | settings
    if family != "gpt2":
        settings |= {"normalization": "rmsnorm", "swiglu": True, "add_bias_linear": False}
        settings |= {"num_key_value_heads": shape.key_value_heads, "ffn_hidden_size": shape.llama_width}
    return ModelConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        vocab_size=shape.words,
        max_position_embeddings=length,
        use_rotary_position_embeddings=family != "gpt2",
        attention_dropout=0,
        hidden_dropout=0,
        recompute_granularity="full" if recompute else None,
        **settings,
    )


def peer_model(config: ModelConfig) -> Any:
    """The same model in transformers, with its fused attention. It is built on the GPU, if there is one."""
    settings: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_attention_heads,
        "max_position_embeddings": config.max_position_embeddings,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if config.swiglu:
        settings |= {"num_key_value_heads": config.num_key_value_heads, "intermediate_size": config.ffn_hidden_size}
        settings["rms_norm_eps"] = config.layernorm_epsilon
    if config.has_experts:
        settings |= {"num_local_experts": config.num_experts[0], "num_experts_per_tok": config.topk}
        theirs = transformers.MixtralConfig(**settings, rope_theta=config.rope_theta)
    elif config.swiglu:
        theirs = transformers.LlamaConfig(**settings)
    else:
        settings["activation_function"] = "gelu_pytorch_tanh"  # what the default, gelu_new, computes, in one kernel
        theirs = transformers.GPT2Config(**settings, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    with launch.local_device():
        model = transformers.AutoModelForCausalLM.from_config(
            theirs, dtype=config.params_dtype, attn_implementation="sdpa"
        ).train()
    if config.recompute_granularity:
        model.gradient_checkpointing_enable()
    return model


def compiled_copy(peer: Any, *, dynamic: bool = False) -> Any:
    """A copy with its layers, its final norm and its loss under `torch.compile`.

    Compiled whole, the model cannot look at its positions to rule out packed documents. It then gives SDPA a dense
    mask, which doubles the work of attention.
    """
    peer = copy.deepcopy(peer)
    body = peer.base_model
    for module in (*body.h, body.ln_f) if peer.config.model_type == "gpt2" else (*body.layers, body.norm):
        module.forward = torch.compile(module.forward, dynamic=dynamic)
    peer.loss_function = torch.compile(peer.loss_function, dynamic=dynamic)
    return peer


def with_expert_loop(peer: Any) -> Any:
    """A copy that loops over its experts in Python, where transformers' default is torch's grouped product.

    The loop's shapes change with every batch, so it stays out of a compiled layer.
    """
    peer = copy.deepcopy(peer)
    peer.set_experts_implementation("eager")
    for layer in peer.base_model.layers:
        layer.mlp.experts = _Uncompiled(layer.mlp.experts)
    return peer


class _Uncompiled(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    @torch.compiler.disable
    def forward(self, *inputs: Tensor) -> Tensor:
        return self.module(*inputs)


def weights_of(peer: Any) -> Reader:
    """The peer's weights as logical tensors."""
    body = peer.base_model
    tensors: dict[str, Tensor] = {}
    if peer.config.model_type == "gpt2":
        modules = {"word_embeddings": body.wte, "position_embeddings": body.wpe, "final_norm": body.ln_f}
        for index, layer in enumerate(body.h):
            modules |= {f"layers.{index}.attention_norm": layer.ln_1, f"layers.{index}.mlp_norm": layer.ln_2}
            linears = {"attention.output": layer.attn.c_proj, "mlp.up": layer.mlp.c_fc, "mlp.down": layer.mlp.c_proj}
            for kind in ("weight", "bias"):
                parts = zip(("query", "key", "value"), getattr(layer.attn.c_attn, kind).t().chunk(3), strict=True)
                tensors |= {f"layers.{index}.attention.{name}.{kind}": rows for name, rows in parts}
                tensors |= {f"layers.{index}.{name}.{kind}": getattr(m, kind).t() for name, m in linears.items()}
    else:
        modules = {"word_embeddings": body.embed_tokens, "final_norm": body.norm}
        for index, layer in enumerate(body.layers):
            own = {"attention_norm": layer.input_layernorm, "mlp_norm": layer.post_attention_layernorm}
            own |= {
                f"attention.{n}": getattr(layer.self_attn, f"{n[0]}_proj") for n in ("query", "key", "value", "output")
            }
            if peer.config.model_type == "mixtral":
                own["mlp.router"], experts = layer.mlp.gate, layer.mlp.experts
                stacks = (*experts.gate_up_proj.chunk(2, 1), experts.down_proj)
                for name, stack in zip(("gate", "up", "down"), stacks, strict=True):
                    tensors |= {f"layers.{index}.mlp.experts.{e}.{name}.weight": each for e, each in enumerate(stack)}
            else:
                own |= {f"mlp.{name}": getattr(layer.mlp, f"{name}_proj") for name in ("gate", "up", "down")}
            modules |= {f"layers.{index}.{name}": module for name, module in own.items()}
    tensors |= {f"{name}.{kind}": p for name, module in modules.items() for kind, p in module.named_parameters()}

    def read(part: Slice) -> Tensor:
        return tensors[part.name].detach().narrow(part.dim, part.span.start, len(part.span))

    return read


def take_turns(functions: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """Each function's times in seconds. Taking turns spreads the machine's moods over all of them."""
    seconds: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds):
        for function, times in zip(functions, seconds, strict=True):
            start = time.perf_counter()
            function()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return seconds


def race(
    ours: Callable[[], object], peers: Mapping[str, Callable[[], object]], rounds: int
) -> tuple[list[float], dict[str, list[float]]]:
    """Our times, and those of each way to run the peer. A way that is far behind in the first round runs no other."""
    our_seconds, *first = take_turns([ours, *peers.values()], 1)
    seconds = dict(zip(peers, first, strict=True))
    close = [way for way in peers if seconds[way][0] <= FAR_BEHIND * min(first)[0]]
    later = take_turns([ours, *(peers[way] for way in close)], rounds - 1)
    for times, more in zip([our_seconds, *(seconds[way] for way in close)], later, strict=True):
        times.extend(more)
    return our_seconds, seconds


def start_local_ranks() -> None:
    """Ranks of one machine, which share its cores and draw the same numbers."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    launch.init_distributed()
    torch.set_num_threads(launch.own_cores())
    torch.manual_seed(0)


def matmul_ceiling(dtype: torch.dtype, device: torch.device) -> float:
    """FLOP/s of a large matrix product, by the fastest way that either side has. On AMX that is Lockstep's own."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    turns = take_turns([lambda: matrix @ matrix, lambda: linear(matrix, matrix)], 5)
    torchs, ours = (2 * size**3 / min(seconds) for seconds in turns)
    if device.type == "cpu":
        print(
            f"A large product runs at {torchs / 1e9:,.0f} GFLOP/s by torch's default, {ours / 1e9:,.0f} by Lockstep's"
        )
    return max(torchs, ours)


def print_table(rows: Sequence[dict[str, str]]) -> None:
    """As Markdown, so that it can go into the docs unchanged."""
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print(f"| {' | '.join(cells)} |")


def bandwidth_ceiling(device: torch.device) -> float:
    """Bytes/s of a sum over a tensor that no cache holds."""
    tensor = torch.ones(2**30 if device.type == "cuda" else 2**27, device=device)
    return tensor.nbytes / min(take_turns([tensor.sum], 7)[0])


def ratio_cell(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """How many times as fast we are, from each side's seconds: at the medians, and the range over the rounds."""
    ratios = [peer / own for own, peer in zip(ours, theirs, strict=False)]  # see `race`
    return f"{statistics.median(theirs) / statistics.median(ours):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def warm_up(peers: Mapping[str, Callable[..., Any]], **options: Any) -> dict[str, Any]:
    """The first result of each way to run the peer. If it does not compile, it is compared eagerly alone."""
    results = {}
    for way, call in peers.items():
        try:
            results[way] = call(**options)
        except RuntimeError as error:
            if way == "eager":
                raise
            print(f"transformers, {way}, is left out: {error}")
    return results


def fastest_peer(seconds: Mapping[str, Sequence[float]], tokens: int) -> tuple[Sequence[float], str]:
    """From the times of each way to run the peer: those of the fastest, and a cell with every way's tokens a second."""
    speeds = {way: tokens / statistics.median(times) for way, times in seconds.items()}
    ways = sorted(speeds, key=speeds.__getitem__, reverse=True)
    if len(ways) == 1:
        return seconds[ways[0]], f"{speeds[ways[0]]:,.1f}"
    return seconds[ways[0]], "; ".join(f"{speeds[way]:,.1f} {way}" for way in ways)
