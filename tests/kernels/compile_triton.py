"""Compiles the Triton kernels for GPUs that are not there, through the product's own launches. Prints JSON lines.

It replaces Triton's driver, so it runs as a process of its own.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from megatron.kernels import Dropout, Mask
from megatron.kernels.backends import Request, triton_attention, triton_kernels


class CompileOnly:
    def __init__(self, kernel):
        self.kernel, self.compiled = kernel, {}

    def __getitem__(self, grid):
        def compile_(*args, **kwargs):
            binary = self.kernel.warmup(*args, grid=grid, **kwargs)
            self.compiled[binary.hash] = binary

        return compile_


def pretend_gpu(generation):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", generation * 10, 32),
    )
    triton.runtime.driver.set_active(driver)


def main(generation, dtypes):
    pretend_gpu(generation)
    triton_attention._generation = lambda tensor: generation
    kernels = {name: CompileOnly(getattr(triton_kernels, name)) for name in triton_attention.KERNELS}
    vars(triton_kernels).update(kernels)
    backend, ids = triton_attention.Triton(), torch.ones(3, 35, dtype=torch.bool)
    for dtype in dtypes:
        for width in [entry[2] for entry in triton_attention.LAUNCHES if entry[:2] == (generation, dtype.itemsize)]:
            # Calls that differ in everything else must share one binary.
            for request, shape, groups in [
                (Request(Mask(), 1, None), (32, 1, 1, width), 1),
                (Request(Mask(False, 1, 7, ids, ids), 0.3, Dropout(0.1, 2**62 + 1)), (35, 3, 6, width - 19), 2),
            ]:
                query = torch.zeros(shape, dtype=dtype)
                inputs = query, query[:, :, :groups], query[:, :, -groups:]
                backend.backward(request, query, *inputs, *backend.forward(request, *inputs))
            for name, kernel in kernels.items():
                while kernel.compiled:
                    binary = kernel.compiled.popitem()[1]
                    used = [word for word in ("wgmma.mma_async", "mma.sync", "atom.") if word in binary.asm["ptx"]]
                    print(json.dumps([name, str(dtype), width, binary.metadata.shared, used]), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), [getattr(torch, name) for name in sys.argv[2:]])
