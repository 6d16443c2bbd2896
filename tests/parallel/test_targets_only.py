"""The loss makes logits for targets only, and no gradient for a frozen output matrix."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron.checkpointing.native import MASTER
from megatron.config.run import OptimizerConfig
from megatron.model import GPTModel
from megatron.parallel import Mesh
from tests import reference
from tests.models import LLAMA, assert_gradients_match, assert_matches, build, expected_weights, reader, sample
from tests.parallel.test_fpdt import chunked
from tests.parallel.test_layouts import in_layout
from tests.ranks import on_ranks

MODEL = replace(LLAMA, num_layers=1, vocab_size=403)  # no other side of a matrix is as long as a rank's words


class OutputWork(TorchDispatchMode):
    """Counts the tokens in the products with the output matrix, and the tensors that are made in its shape."""

    def __init__(self, weight):
        super().__init__()
        self.shape, self.tokens, self.buffers = weight.shape, 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.name().split("::")[1].split(".")[0] in ("mm", "addmm", "addmm_", "linear"):
            left, right = [each for each in args if isinstance(each, torch.Tensor)][-2:]
            if self.shape[0] in (*left.shape, *right.shape):
                (count,) = {*left.shape, *right.shape} - {*self.shape}
                self.tokens += count
        if not operator.is_view:
            self.buffers += sum(getattr(leaf, "shape", None) == self.shape for leaf in tree_leaves(result))
        return result


def few_targets():
    """The first half of the sequence has none, so neither has the first of two Ulysses ranks."""
    ids, labels = sample(length=16)[:2]
    labels[:, :9] = -100
    labels[1, 11:14] = -100
    return ids, labels


def check_work(config, mesh):
    ids, labels = few_targets()
    own_ids, own_labels = (mesh.split(each, 1, config=config) for each in (ids, labels))
    targets = int((own_labels != -100).sum())
    weights = expected_weights(config)
    expected = reference.token_losses(reference.gpt(config, weights, ids)[0], labels).sum() / (labels != -100).sum()
    expected.backward()

    for is_weighted in (True, False):
        for is_frozen in (False, True):
            model = build(config, mesh)
            matrix = model.output_layer.weight.requires_grad_(not is_frozen)
            with OutputWork(matrix) as work:
                if is_weighted:
                    loss = model(own_ids, labels=own_labels, loss_mask=labels != -100)[0]
                else:
                    loss = model(own_ids, labels=own_labels)[0].sum() / (labels != -100).sum()
                # The embedding has the matrix's shape, so its gradient is made outside the count.
                torch.autograd.grad(loss, trained_after_embedding(model), retain_graph=True)
            # The logits, for each token's loss the logits again, the hidden states' gradient, and the matrix's.
            assert work.tokens == targets * (2 + (not is_weighted) + (not is_frozen))
            assert (work.buffers == 0) == is_frozen

            assert_matches(loss, expected)
            loss.backward()
            mesh.reduce_gradients(model)
            assert (matrix.grad is None) == is_frozen
            assert_gradients_match(model.encoder if is_frozen else model, weights)


def trained_after_embedding(model):
    return [each for each in (*model.encoder.parameters(), model.output_layer.weight) if each.requires_grad]


@pytest.mark.parametrize("config", [MODEL, chunked(MODEL, 6)], ids=["whole", "fpdt"])
@pytest.mark.parametrize(("tp", "sp", "sequence_parallel"), [(1, 1, False), (2, 1, False), (2, 1, True), (1, 2, False)])
def test_only_targets_are_multiplied_and_a_frozen_matrix_gets_no_gradient(config, tp, sp, sequence_parallel):
    in_layout(check_work, config, tp, sp, sequence_parallel)


def check_step(config, zero_stage):
    from megatron.training.engine import Engine

    mesh, (ids, labels), weights = Mesh(sp=2), few_targets(), expected_weights(config)
    labels[:, 9:15] = -100  # under FPDT too, the first rank then has no target
    expected = reference.token_losses(reference.gpt(config, weights, ids)[0], labels).sum() / (labels != -100).sum()
    expected.backward()
    norm = torch.cat([weight.grad.flatten() for weight in weights.values()]).norm()

    engine = Engine(lambda: GPTModel(config, mesh=mesh), config, OptimizerConfig(zero_stage=zero_stage), mesh)
    engine.load({MASTER: reader(reference.random_weights(config))})
    own_ids, own_labels = (mesh.split(each, 1, config=config) for each in (ids, labels))
    loss = engine(own_ids, labels=own_labels, loss_mask=labels != -100)[0]
    engine.backward(loss, 1)
    assert_matches(loss, expected)
    assert_matches(torch.tensor(engine.step(0.1, 0.0).grad_norm), norm)
    engine.close()
    return int((own_labels != -100).sum())


@pytest.mark.parametrize(
    ("config", "zero_stage"), [(MODEL, 2), (MODEL, 3), (chunked(MODEL, 6), 3)], ids=["2", "3", "fpdt"]
)
def test_a_rank_without_targets_takes_part_in_zeros_step(config, zero_stage):
    assert on_ranks(2, check_step, config, zero_stage) == [0, 3]
