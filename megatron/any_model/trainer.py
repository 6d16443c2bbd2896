"""transformers' Trainer for a model that `init_sequence_parallel` has split."""

from contextlib import nullcontext
from typing import Any

from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import Trainer

from megatron.any_model.forward import find_split_forward
from megatron.errors import UsageError


class SequenceParallelTrainer(Trainer):
    """Each rank loads its own batches as usual, and the ranks that share sequences work through them together.

    So the batch size, the number of steps and the averaged gradient are those of plain data parallelism.
    """

    def __init__(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        forward = find_split_forward(model)
        if forward is None:
            raise UsageError("call megatron.init_sequence_parallel(model, mesh) before making this trainer")
        self.sequence_group = forward.mesh.sequence_group
        super().__init__(model, *args, **kwargs)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise UsageError("SequenceParallelTrainer cannot use deepspeed or fsdp; for ZeRO, use deepspeed.initialize")
        if self.args.neftune_noise_alpha:
            raise UsageError("NEFTune would scale its noise by one rank's tokens; leave out neftune_noise_alpha")
        if self.accelerator.num_processes != forward.mesh.world.size:
            raise UsageError("Trainer does not see the mesh's ranks; start them with torchrun, and on CPUs set use_cpu")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.model_wrapped is self.model:
            # After an `evaluate`, accelerate would take the model for wrapped, and no gradient would be reduced.
            self.model._is_accelerate_prepared = False
        return super().train(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        batches, losses = self._group_batches(inputs), []
        # Without `average_tokens_across_devices`, each rank has counted the tokens of its own batches.
        counts = self.sequence_group.gather_objects(send_to_device(num_items_in_batch, "cpu"))
        for index, (batch, count) in enumerate(zip(batches, counts, strict=True)):
            with nullcontext() if index == len(batches) - 1 else self.accelerator.no_sync(model):
                losses.append(super().training_step(model, batch, send_to_device(count, self.args.device)))
        return losses[self.sequence_group.rank]

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        if not prediction_loss_only:
            raise UsageError("SequenceParallelTrainer evaluates only the loss; leave out compute_metrics and predict")
        results = []
        for batch in self._group_batches(inputs):
            results.append(super().prediction_step(model, batch, prediction_loss_only, ignore_keys))
        return results[self.sequence_group.rank]

    def _group_batches(self, inputs: Any) -> list[Any]:
        return self.sequence_group.gather_objects(send_to_device(dict(inputs), "cpu"))
