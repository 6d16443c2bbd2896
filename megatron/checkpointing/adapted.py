"""A checkpoint seen with its LoRA adapter merged into the weights, or with a new adapter beside them."""

from dataclasses import replace

from torch import Tensor

from megatron.checkpointing.source import Source, logical_tensors, some
from megatron.config import ModelConfig
from megatron.config.lora import NO_ADAPTER
from megatron.errors import UsageError
from megatron.parallel.adapters import B, initial_factor, is_factor, name_of_a
from megatron.parallel.group import Group
from megatron.parallel.slices import Slice


def describe_adapter(config: ModelConfig) -> str:
    alpha = config.adapter_scale * config.lora_rank
    return f"rank {config.lora_rank} and alpha {alpha:g} on {', '.join(config.adapter_targets)}"


class _View(Source):
    def __init__(self, stored: Source, config: ModelConfig) -> None:
        if stored.own_tensors:
            raise UsageError(
                f"{stored.folder} holds {some(stored.own_tensors)}, which a script added to the model, so no adapter "
                "can be merged or added; keep the --lora flags that it was saved with"
            )
        self.stored, self.config = stored, config
        self.folder, self.format, self.notes = stored.folder, stored.format, list(stored.notes)
        self.tokenizer, self.hf_files, self.rotary_fault = stored.tokenizer, stored.hf_files, stored.rotary_fault

    def verify_weights(self, ranks: Group) -> None:
        self.stored.verify_exact_weights(ranks)


class Merged(_View):
    """A plain model that computes what `stored` does with its adapter."""

    def __init__(self, stored: Source) -> None:
        super().__init__(stored, replace(stored.config, **NO_ADAPTER))
        self._factors = {name: part for name, part in logical_tensors(stored.config).items() if is_factor(part)}
        self.notes.append(f"its adapter of {describe_adapter(stored.config)} is merged into the weights")

    def read(self, part: Slice) -> Tensor:
        """A merged weight is in fp32, so that it is rounded only once, to the precision that the caller wants."""
        weight, projection = self.stored.read_exact(part), part.name.removesuffix(".weight")
        a_name = name_of_a(self.stored.config, projection)
        if a_name is None:
            return weight
        # The factor that is split as the weight is has the weight's `dim`.
        a, b = self._factors[a_name], self._factors[f"{projection}.{B}"]
        if part.dim == 0:
            b = replace(b, span=part.span)
        else:
            a = replace(a, span=part.span)
        a_values, b_values = self.stored.read_exact(a).float(), self.stored.read_exact(b).float()
        return weight.float().addmm(b_values, a_values, alpha=self.stored.config.adapter_scale)


class WithNewAdapter(_View):
    """The plain model `stored`, and the initial values of the adapter that `wanted` describes."""

    def __init__(self, stored: Source, wanted: ModelConfig, seed: int) -> None:
        super().__init__(stored, replace(stored.config, **{name: getattr(wanted, name) for name in NO_ADAPTER}))
        self.base_name, self._seed = stored.base_name, seed
        self.notes.append(f"training a new adapter of {describe_adapter(wanted)}; all other weights are frozen")

    def read(self, part: Slice) -> Tensor:
        return initial_factor(part, self._seed) if is_factor(part) else self.stored.read_exact(part)
