"""How long a Llama takes to get its random weights, beside drawing them block by block on one thread.

usage: python benchmarks/initialization.py [--size 8b] [--whole] [--skip-plain]

On a GPU the whole model is built. On the CPU each layer and word table is built and dropped in turn, so that 2 GB of
memory are enough; --whole keeps them.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from common import Shape, our_config, print_table
from torch import Tensor, nn

from megatron.config import ModelConfig, precision_fields
from megatron.kernels.dropout import derive_seed
from megatron.model import GPTModel, ParallelTransformerLayer
from megatron.parallel import Mesh, launch
from megatron.parallel.initialization import Initializer
from megatron.parallel.slices import Layout
from megatron.parallel.vocabulary import VocabParallelEmbedding


class PlainInitializer(Initializer):
    """The definition of the weights, for whole tensors."""

    def normal(self, layout: Layout, std: float, dtype: torch.dtype) -> Tensor:
        assert self.seed is not None
        tensor = layout.allocate(dtype)
        for part, view in layout.views(tensor):
            blocks = []
            for start in range(0, part.shape[part.dim], 256):
                generator = torch.Generator().manual_seed(derive_seed(self.seed, part.name, start))
                block = torch.empty(min(256, part.shape[part.dim] - start), part.shape[1 - part.dim], device="cpu")
                blocks.append(block.normal_(0, std, generator=generator))
            view.copy_(torch.cat(blocks).movedim(0, part.dim))
        return tensor


def pieces(config: ModelConfig, is_whole: bool) -> list[Callable[..., nn.Module]]:
    """Each takes an `initializer`."""
    mesh = Mesh.single()
    if is_whole:
        return [partial(GPTModel, config, mesh=mesh)]
    tables = [partial(VocabParallelEmbedding, config, mesh, name) for name in ("word_embeddings", "output_layer")]
    layers = [partial(ParallelTransformerLayer, config, index + 1, mesh=mesh) for index in range(config.num_layers)]
    return [*tables, *layers]


def measure(builders: Sequence[Callable[..., nn.Module]], is_plain: bool) -> tuple[dict[str, str], int]:
    """A row of the table, and the sum of the weights' bit patterns."""
    device, seconds, cpu_seconds, count, checksum = launch.local_device(), 0.0, 0.0, 0, 0
    initializer = PlainInitializer(seed=0) if is_plain else Initializer(seed=0)
    for build in builders:
        with device:
            start, cpu_start = time.perf_counter(), time.process_time()
            module = build(initializer=initializer)
            if device.type == "cuda":
                torch.cuda.synchronize()
        seconds += time.perf_counter() - start
        cpu_seconds += time.process_time() - cpu_start
        for parameter in module.parameters():
            count += parameter.numel()
            checksum += int(parameter.detach().view(torch.int64).sum())
        del module
    row = {
        "Drawn": "plainly" if is_plain else f"by Lockstep, with {launch.own_cores()} cores",
        "Parameters": f"{count / 1e9:.2f}B",
        "Seconds": f"{seconds:.1f}",
        "CPU seconds": f"{cpu_seconds:.1f}",
    }
    return row, checksum


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=Shape.NAMED, default="8b")
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--skip-plain", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)  # as under torchrun
    settings = precision_fields(torch.bfloat16) | {"untie_embeddings_and_output_weights": True}
    config = our_config("llama", Shape.NAMED[args.size], 8192, recompute=False, **settings)
    is_whole = args.whole or torch.cuda.is_available()
    print(f"bf16 on {launch.local_device()}, {'the whole model' if is_whole else 'built and dropped layer by layer'}")

    sides = [False] if args.skip_plain else [False, True]
    results = [measure(pieces(config, is_whole), is_plain) for is_plain in sides]
    print_table([row for row, _ in results])
    if len({checksum for _, checksum in results}) > 1:
        raise SystemExit("the two ways gave different weights")


if __name__ == "__main__":
    main()
