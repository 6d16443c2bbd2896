"""When Ulysses' messages leave and are waited for. tests/parallel/test_layouts.py checks what they compute."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.model import ParallelAttention
from megatron.parallel import Mesh, launch
from tests.models import build, with_heads
from tests.ranks import on_ranks


class Timeline(TorchDispatchMode):
    """The starts, the waits and the attention kernels in order, and the number of elements sent."""

    def __init__(self):
        super().__init__()
        self.events, self.sent, self._messages = [], 0, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if "all_to_all" in operator.name():
            self.events.append(f"start {len(self._messages)}")
            self._messages.append(result)
            self.sent += args[0].numel()
        elif "wait_tensor" in operator.name():
            self.events.append(f"wait {[message.data_ptr() for message in self._messages].index(args[0].data_ptr())}")
        elif "attention" in operator.name() and self.events[-1] != "attend":
            self.events.append("attend")
        return result


def timelines(heads):
    mesh, device = Mesh(sp=2), launch.local_device()
    module = build(with_heads(*heads), mesh, ParallelAttention).to(device)
    hidden = torch.randn(5, 2, 32, device=device)
    with Timeline() as forward:
        output, _ = module(hidden)
    with Timeline() as backward:
        output.sum().backward()
    return forward.events, backward.events, forward.sent


@pytest.mark.parametrize("heads", [(4, 4), (9, 3), (8, 1)], ids=str)
def test_half_of_the_heads_travel_while_the_others_attend_in_both_directions(heads):
    start, end = ["start 0", "start 1", "wait 0", "attend", "start 2"], ["wait 1", "attend", "start 3"]
    for forward, backward, _ in on_ranks(2, timelines, heads):
        assert forward == [*start, *end, "wait 2", "wait 3"]
        assert backward == forward


def test_a_key_value_head_that_both_halves_read_is_sent_once():
    # Each of 2 ranks gets 4 queries, a key and a value for 5 x 2 tokens, and returns 4 heads for 10 x 2.
    assert [sent for *_, sent in on_ranks(2, timelines, (8, 1))] == [(2 * 6 * 10 + 4 * 20) * 8] * 2
