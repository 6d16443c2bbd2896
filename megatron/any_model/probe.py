"""Finds out, in one process, whether a model gives the same results when its sequence is split.

The model runs a short batch three times: with its own attention, with ours, and on scattered tokens alone, for which
attention's results are replayed. If tokens meet only in attention, all three agree.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from megatron.any_model.batch import PACKING, PADDING, PLAIN, Batch
from megatron.any_model.interface import IMPLEMENTATION, attending_with
from megatron.errors import UsageError
from megatron.kernels.attention import BoundAttention

_LENGTH = 23
_PART = [2, 3, 5, 7, 8, 10, 12, 13, 15, 17, 19, 20, 22]  # 13 tokens, which is unlikely to be a size of the model
_FAR = 2**20
_MIXES = "it mixes tokens outside attention, or counts their positions for itself"


def find_obstacles(model: PreTrainedModel, ulysses_ranks: int) -> dict[str, str]:
    """For each kind of batch that the model cannot be split on, why not. The model is left as it was."""
    # Beside the training mode, a dynamic rotary embedding remembers the longest sequence that it has seen.
    states = {module: vars(module) | dict(module.named_buffers(recurse=False)) for module in model.modules()}
    implementation = model.config._attn_implementation  # transformers has a public setter, but no getter
    obstacles = {}
    model.eval()
    try:
        for kind, inputs in _batches(model).items():
            try:
                with torch.no_grad():
                    _compare(model, inputs, ulysses_ranks)
            except UsageError as error:
                obstacles[kind] = str(error)
            except IndexError as error:  # a table of positions, under `_Watch`
                obstacles[kind] = f"{_MIXES} (IndexError: {error})"
            except Exception as error:  # the model's own code, which may fail in any way on our mask or on a part
                obstacles[kind] = f"it fails on a trial batch ({type(error).__name__}: {error})"
            if PLAIN in obstacles:
                break
    finally:
        model.set_attn_implementation(implementation)
        for module, state in states.items():
            for name, value in state.items():
                if getattr(module, name, value) is not value:
                    setattr(module, name, value)
    return obstacles


def _batches(model: PreTrainedModel) -> dict[str, dict[str, Tensor]]:
    words = model.config.get_text_config().vocab_size
    ids = torch.randint(words // 4, words // 2, (2, _LENGTH), generator=torch.Generator().manual_seed(0), device="cpu")
    ids, places = ids.to(model.device), torch.arange(_LENGTH, device=model.device)
    return {
        PLAIN: {"input_ids": ids},
        PADDING: {"input_ids": ids, "attention_mask": torch.stack([places >= 4, places >= 2]).long()},
        PACKING: {"input_ids": ids, "position_ids": torch.where(places < 5, places, places - 5).repeat(2, 1)},
    }


def _compare(model: PreTrainedModel, inputs: dict[str, Tensor], ulysses_ranks: int) -> None:
    ids = inputs["input_ids"]
    batch = Batch.read(ids, inputs.get("attention_mask"), inputs.get("position_ids"))
    part = torch.tensor(_PART, device=ids.device)
    is_exact = model.dtype.itemsize >= 4 and not torch.is_autocast_enabled(ids.device.type)
    is_exact &= not (ids.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32")
    calls: list[tuple[Tensor, ...]] = []

    def require_close(actual: Tensor, expected: Tensor, reason: str) -> None:
        """Both have a row for each token. In low precision, rounding may send a few tokens to other experts."""
        actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
        if not (errors.max() < 2e-4 if is_exact else errors.median() < 0.1):
            raise UsageError(reason)

    def record(query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None, _: float) -> Tensor:
        if query.size(2) < ulysses_ranks:
            raise UsageError(f"it has {query.size(2)} heads, too few for sp={ulysses_ranks}; use cp for the rest")
        output = BoundAttention(mask=batch.mask.with_window(window), scale=scale)(query, key, value)
        calls.append((query, key, value, output.clone()))
        return output

    def replay(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
        *recorded, output = calls.pop(0)
        for actual, expected in zip((query, key, value), recorded, strict=True):
            require_close(actual, expected[part], _MIXES)
        return output[part]

    model.set_attn_implementation("eager")
    with _Watch():
        own = model.forward(**inputs, labels=ids, use_cache=False, return_dict=True)
    model.set_attn_implementation(IMPLEMENTATION)
    with attending_with(record):
        whole = model.forward(**batch.arguments(torch.arange(_LENGTH, device=ids.device))).logits
    if not calls:
        raise UsageError("it does not use transformers' attention interface")
    with attending_with(replay), _Watch(poisoned_length=len(part)):
        alone = model.forward(**batch.arguments(part)).logits
    require_close(alone.flatten(0, 1), whole[:, part].flatten(0, 1), _MIXES)
    is_real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    require_close(whole[is_real], own.logits[is_real], "it masks or numbers its tokens in a way of its own")
    loss = F.cross_entropy(own.logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())
    if not (own.loss - loss).abs() <= loss * max(1e-5, 2 * torch.finfo(own.loss.dtype).eps):
        raise UsageError("its loss is not the cross-entropy of the next token alone")


class _Watch(TorchFunctionMode):
    """Catches what the results on a short batch may not show.

    A convolution may start as the identity. Positions that a model counts for itself may matter only far into a
    sequence, so a count of `poisoned_length` is moved far out.
    """

    def __init__(self, poisoned_length: int | None = None) -> None:
        super().__init__()
        self.poisoned_length = poisoned_length

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv1d:
            raise UsageError("it mixes tokens outside attention, in a convolution or a state-space layer")
        result = func(*args, **(kwargs or {}))
        if func is torch.arange and len(result) == self.poisoned_length:
            return result + _FAR
        return result
