"""Chooses how a block runs. That happens once, when the model is built."""

from megatron.config import ModelConfig
from megatron.execution.chunked import RunInChunks
from megatron.execution.compiled import require_compiler, run_compiled
from megatron.execution.steps import Execution, run_plainly


def choose_execution(config: ModelConfig, *, compiles: bool, is_recomputed: bool) -> Execution:
    """Without FPDT it is the stack that recomputes, since it may checkpoint several layers together."""
    execution: Execution = run_plainly
    if compiles:
        require_compiler()
        execution = run_compiled
    if config.ds_sequence_parallel_fpdt:
        execution = RunInChunks(execution, keeps_attention=not is_recomputed)
    return execution
