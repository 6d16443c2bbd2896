"""What a training run is. Fields are named as Megatron-DeepSpeed names its parsed flags."""

from dataclasses import dataclass

from megatron.config.model import ModelConfig
from megatron.config.run.data import DEFAULT_TOKENIZER, TOKENIZER_TYPES, DataConfig, TokenizerConfig
from megatron.config.run.loop import QKV_LAYOUTS, CheckpointConfig, LoggingConfig, LoopConfig
from megatron.config.run.optimizer import OptimizerConfig
from megatron.config.run.parallel import ParallelConfig
from megatron.config.run.schedule import ScheduleConfig
from megatron.errors import UsageError

__all__ = [
    "DEFAULT_TOKENIZER",
    "QKV_LAYOUTS",
    "TOKENIZER_TYPES",
    "CheckpointConfig",
    "DataConfig",
    "LoggingConfig",
    "LoopConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "RunConfig",
    "ScheduleConfig",
    "TokenizerConfig",
]


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    model: ModelConfig  # its vocab_size is None: the tokenizer decides it
    parallel: ParallelConfig
    tokenizer: TokenizerConfig
    data: DataConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    loop: LoopConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig

    def __post_init__(self) -> None:
        model, seq_length = self.model, self.data.seq_length
        if self.parallel.pipeline_model_parallel_size > model.num_layers:
            raise UsageError(
                f"--pipeline-model-parallel-size {self.parallel.pipeline_model_parallel_size} is more than "
                f"--num-layers {model.num_layers}; each stage needs a layer, so lower it"
            )
        if self.parallel.ranks_sharing_heads > model.num_attention_heads:
            raise UsageError(
                f"{self.parallel.describe_heads()} is {self.parallel.ranks_sharing_heads} ranks, more than "
                f"--num-attention-heads {model.num_attention_heads}; each rank needs a head, so lower those sizes"
            )
        if model.max_position_embeddings and seq_length > model.max_position_embeddings:
            raise UsageError(
                f"--seq-length {seq_length} is above --max-position-embeddings {model.max_position_embeddings}; "
                "shorten the first or raise the second"
            )
        self.schedule.check_fit(seq_length, self.parallel.data_parallel_size)
        if model.fp16 and self.optimizer.loss_scale is None:
            self.optimizer.check_dynamic_loss_scale()
