"""Where and when a model is computed. No field here changes what it computes, so checkpoints do not record them."""

from dataclasses import dataclass
from typing import Annotated

from megatron.config.rules import Config, Size, one_of

ATTENTION_BACKENDS = ("auto", "torch", "triton", "reference")


@dataclass(frozen=True, kw_only=True)
class ExecutionConfig(Config):
    sequence_parallel: bool = False
    recompute_granularity: Annotated[str | None, one_of("full", "selective")] = None
    recompute_method: Annotated[str | None, one_of("uniform", "block")] = None
    recompute_num_layers: Size = 1
    checkpoint_in_cpu: bool = False
    ds_sequence_parallel_fpdt: bool = False
    ds_sequence_parallel_fpdt_chunk_size: Size = 65536
    ds_sequence_parallel_fpdt_offloading: bool = False
    attention_backend: Annotated[str, one_of(*ATTENTION_BACKENDS)] = "auto"
    fused_kernels: bool = True
    compile: bool = False

    @property
    def chunk_size(self) -> int | None:
        """Tokens in one of FPDT's chunks, over all ranks; None on the other paths."""
        return self.ds_sequence_parallel_fpdt_chunk_size if self.ds_sequence_parallel_fpdt else None

    @property
    def offloads_layer_inputs(self) -> bool:
        """Whether the inputs that layers keep for backward are offloaded to host memory."""
        return self.checkpoint_in_cpu or (self.ds_sequence_parallel_fpdt and self.ds_sequence_parallel_fpdt_offloading)

    def recomputes(self, layer_index: int) -> bool:
        """Whether this layer, counted within its pipeline stage, keeps nothing but its input for backward."""
        if self.recompute_granularity != "full":
            return False
        return self.recompute_method != "block" or layer_index < self.recompute_num_layers
