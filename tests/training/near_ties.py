"""Lets the float64 loop choose a half-precision run's experts, for the few tokens at which rounding has decided.

Another expert changes a token's result by far more than rounding does, so no tolerance could cover that.
"""

from collections import defaultdict
from contextlib import ExitStack
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from megatron.model.router import Scores
from tests import reference

_patches, _calls = ExitStack(), []


def start_recording(step):
    """On a rank: keeps each router's inputs and logits, under the number of steps that its weights have taken."""
    from megatron.training.engine import Engine

    steps = _patches.enter_context(mock.patch.object(Engine, "step", autospec=True, side_effect=Engine.step))
    forward = Scores.forward

    def record(module, hidden, lengths=None):
        logits, name = forward(module, hidden, lengths), module.layouts["weight"].slices[0].name
        rows = torch.cat([hidden.detach().double(), logits.detach().double()], 2).flatten(0, 1).cpu()
        _calls.append(((step + steps.call_count, name), rows))
        return logits

    _patches.enter_context(mock.patch.object(Scores, "forward", record))
    _calls.clear()


def stop_recording():
    _patches.close()
    return _calls


def following(calls, topk, tolerance, train, argv):
    """`train(argv)`, in which a token takes the run's logits if those choose otherwise but are within the tolerance."""
    recorded, steps = defaultdict(list), []
    for key, rows in calls:
        recorded[key].append(rows)

    def probabilities(name, x, logits):
        rows = torch.cat(recorded[len(steps), f"{name}.weight"]).to(x.device)
        inputs, scores = rows.split([x.size(2), logits.size(2)], 1)
        theirs = scores[torch.cdist(x.detach(), inputs).argmin(2)]  # a token is known by its hidden state
        differs = (theirs.topk(topk).indices != logits.topk(topk).indices).any(2, keepdim=True)
        change = (theirs - logits.detach()) * differs
        assert change.abs().max() <= tolerance * scores.abs().max(), f"{name} chose otherwise, and not at a near tie"
        return (logits + change).softmax(2)

    with (
        register_optimizer_step_post_hook(lambda optimizer, *_: steps.append(optimizer)),
        mock.patch.object(reference, "router_probabilities", probabilities),
    ):
        return train(argv)
