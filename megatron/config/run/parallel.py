"""How the ranks are arranged."""

from dataclasses import dataclass
from typing import Annotated

from megatron.config.rules import Config, Positive, multiples_near, one_of
from megatron.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(Config):
    world_size: Positive[int] = 1
    tensor_model_parallel_size: Positive[int] = 1
    ds_sequence_parallel_size: Positive[int] = 1
    context_parallel_size: Positive[int] = 1
    moe_expert_parallel_size: Positive[int] = 1
    pipeline_model_parallel_size: Positive[int] = 1
    num_layers_per_virtual_pipeline_stage: Positive[int | None] = None
    # None: NCCL if each rank has a GPU of its own, else gloo.
    distributed_backend: Annotated[str | None, one_of("nccl", "gloo")] = None
    distributed_timeout_minutes: Positive[float] = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.world_size % self.ranks_per_replica:
            raise UsageError(
                f"the world size {self.world_size} is not a multiple of {self.describe_replica()}; start "
                f"{multiples_near(self.world_size, self.ranks_per_replica)} processes with torchrun or deepspeed, "
                "or lower those sizes"
            )
        sharers = self.world_size // (self.tensor_model_parallel_size * self.pipeline_model_parallel_size)
        if sharers % self.moe_expert_parallel_size:
            raise UsageError(
                f"--moe-expert-parallel-size {self.moe_expert_parallel_size} does not divide {sharers}, the number of "
                "ranks for each tensor-parallel rank of a pipeline stage; lower it, or start more processes"
            )

    @property
    def ranks_sharing_heads(self) -> int:
        return self.tensor_model_parallel_size * self.ds_sequence_parallel_size

    @property
    def ranks_per_stage(self) -> int:
        return self.ranks_sharing_heads * self.context_parallel_size

    @property
    def ranks_per_replica(self) -> int:
        return self.ranks_per_stage * self.pipeline_model_parallel_size

    def describe_heads(self) -> str:
        return " x ".join(self.as_flags("tensor_model_parallel_size", "ds_sequence_parallel_size"))

    def describe_replica(self) -> str:
        others = [name for name in ("context_parallel_size", "pipeline_model_parallel_size") if getattr(self, name) > 1]
        return " x ".join([self.describe_heads(), *self.as_flags(*others)])

    def stages_per_rank(self, num_layers: int) -> int:
        """More than 1 with an interleaved schedule. Layers that are left over lengthen the first stages."""
        ranks, length = self.pipeline_model_parallel_size, self.num_layers_per_virtual_pipeline_stage
        if length is None or ranks == 1:
            return 1
        return max(1, num_layers // (ranks * length))

    @property
    def data_parallel_size(self) -> int:
        return self.world_size // self.ranks_per_replica
