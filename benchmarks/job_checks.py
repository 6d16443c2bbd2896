"""What the main job requires of its steps. Each check prints its finding, or ends the job with the reason."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

FUSED_ON_GPU = ("loss", "norm", "rotary", "swiglu")
LOSS_MUST_FALL_TO = 0.85  # of the first iteration's
LOGIT_TOLERANCE = 1e-5  # of the largest logit, in fp32


class Iteration(NamedTuple):
    number: int
    seconds: float
    loss: float


def iterations_in(output: str) -> list[Iteration]:
    """From the lines of a run that logs each iteration. The line of a skipped one has no loss, which counts as NaN."""
    iterations = []
    for number, milliseconds, rest in re.findall(r"iteration +(\d+)/.*?per iteration \(ms\): ([\d.]+)(.*)", output):
        loss = re.search(r"lm loss: (\S+)", rest)
        iterations.append(Iteration(int(number), float(milliseconds) / 1000, float(loss[1]) if loss else math.nan))
    return iterations


def check_kernels(output: str, device_type: str) -> None:
    """Reads a line such as `> kernels that ran: attention: cuda-flash, cudnn; loss: triton`."""
    lines = re.findall(r"kernels that ran: (.+)", output)
    entries = [entry.partition(": ") for line in lines for entry in line.strip().split("; ")]
    used = [(operation, kernel) for operation, _, kernels in entries for kernel in kernels.split(", ")]
    if not any(operation == "attention" for operation, _ in used):
        raise SystemExit("the command did not name the attention kernels that it ran")
    for operation, kernel in used:
        is_unfused = device_type == "cuda" and operation in FUSED_ON_GPU and kernel == "torch"
        if kernel == "reference" or is_unfused:
            raise SystemExit(f"a reference kernel ran ({operation}: {kernel}); the main job must use the fused ones")
    print(f"checked: no reference kernel ran ({'; '.join(lines)})")


def check_loss_falls(iterations: Sequence[Iteration]) -> None:
    if skipped := [str(iteration.number) for iteration in iterations if not math.isfinite(iteration.loss)]:
        raise SystemExit(f"these iterations had no finite loss: {', '.join(skipped)}")
    first, last = iterations[0].loss, statistics.mean(iteration.loss for iteration in iterations[-5:])
    if not last < LOSS_MUST_FALL_TO * first:
        raise SystemExit(f"the loss went from {first:.3f} to {last:.3f}, not below {LOSS_MUST_FALL_TO * first:.3f}")
    print(f"checked: the loss fell from {first:.3f} to {last:.3f}")


def check_resumed_losses(resumed: Sequence[Iteration], expected: Sequence[Iteration], tolerance: float) -> None:
    numbers, expected_numbers = ([iteration.number for iteration in run] for run in (resumed, expected))
    if numbers != expected_numbers:
        raise SystemExit(f"the resumed run took iterations {numbers}, not {expected_numbers}")
    errors = [abs(ours.loss / theirs.loss - 1) for ours, theirs in zip(resumed, expected, strict=True)]
    for ours, theirs, error in zip(resumed, expected, errors, strict=True):
        if not error <= tolerance:
            raise SystemExit(f"iteration {ours.number} had a loss of {theirs.loss}, but {ours.loss} when resumed")
    print(f"checked: the resumed run repeats {len(errors)} losses of the first, to {max(errors):.1e}")


def check_same_logits(ours: Tensor, theirs: Tensor) -> None:
    error = ((ours - theirs).abs().max() / theirs.abs().max()).item()
    if not error <= LOGIT_TOLERANCE:
        raise SystemExit(f"transformers' logits from the export are {error:.1e} of the largest from the checkpoint's")
    print(f"checked: transformers gives the checkpoint's logits from the export, to {error:.1e} of the largest")


@torch.no_grad()
def check_same_text(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    prompt: str,
    continuation: str,
    new_tokens: int,
    tolerance: float,
) -> None:
    """The text must be the model's greedy one. Where rounding could break a tie, either token will do."""
    text = prompt + continuation

    def leads_to_text(ids: list[int], tokens_left: int) -> bool:
        written = tokenizer.decode(ids, skip_special_tokens=True)
        if not tokens_left or ids[-1] == tokenizer.eos_token_id:
            return written == text
        if not text.startswith(written.rstrip("\ufffd")):  # the bytes of one character may come in several tokens
            return False
        logits = model(torch.tensor([ids])).logits[0, -1]
        likeliest = (logits >= logits.max() - tolerance * logits.abs().max()).nonzero().flatten().tolist()
        return any(leads_to_text([*ids, token], tokens_left - 1) for token in likeliest)

    if not leads_to_text(tokenizer.encode(prompt), new_tokens):
        raise SystemExit(f"transformers does not write {text!r} from the export")
    print("checked: transformers writes the same text from the export")
