"""What a pretraining run must compute, as a float64 loop around tests/reference.py.

A curriculum must be that of tests/features.py.
Only the parsed flags, the samples and the initial weights come from the product, the last as one process makes them.
"""

import math
from dataclasses import dataclass, replace

import torch

from megatron.config.arguments import parse_run
from megatron.data.loader import build_datasets
from megatron.model import GPTModel
from megatron.parallel import Mesh, launch
from megatron.parallel.slices import parameter_layouts
from tests import reference
from tests.features import CURRICULUM_LENGTHS

END_OF_DOCUMENT, WORDS = 100, 101


@dataclass
class Expected:
    losses: torch.Tensor
    balance_losses: torch.Tensor  # times --moe-loss-coeff, as they are logged
    grad_norms: torch.Tensor
    validation: torch.Tensor  # during the run and at its end, and then the test loss
    tensors: dict  # by (kind, name), as in a checkpoint


def initial_weights(config, seed):
    torch.manual_seed(seed)
    with torch.device(launch.local_device()):
        model = GPTModel(config, mesh=Mesh.single())
    views = [pair for parameter, layout in parameter_layouts(model) for pair in layout.views(parameter)]
    return reference.leaves({part.name: view.detach() for part, view in views})


def batch_loss(run, weights, dataset, number, length=None):
    """The loss and the balance loss of the dataset's global batch with this number."""
    size = run.schedule.global_batch_size
    text = torch.stack([torch.tensor(dataset[number * size + row]["text"]) for row in range(size)])
    ids, labels = text[:, :-1][:, :length], text[:, 1:][:, :length]
    is_end = (ids == END_OF_DOCUMENT).long()
    documents = 1 + is_end.cumsum(1) - is_end
    places_in_documents = (documents[:, :, None] == documents[:, None, :]).tril(-1).sum(2)
    segments = documents if run.data.reset_attention_mask else None
    positions = places_in_documents if run.data.reset_position_ids else None
    counted = 1 - is_end if run.data.eod_mask_loss else torch.ones_like(ids)
    lengths = (documents[:, :, None] == documents[:, None, :]).sum(2) if run.data.reset_position_ids else None
    routers = []
    logits, _ = reference.gpt(run.model, weights, ids, segments, positions, lengths=lengths, routers=routers)
    losses = reference.token_losses(logits, labels) * counted
    micro_batches = size // run.schedule.micro_batch_size
    means = 1 if run.data.calculate_per_token_loss else micro_batches
    balance = balance_loss(run.model, [part for layer in routers for part in layer.chunk(micro_batches)])
    return (losses.view(means, -1).sum(1) / counted.view(means, -1).sum(1)).mean(), balance / micro_batches


def balance_loss(config, routers):
    """The sum over some [b, s, experts] of probabilities, each of which is balanced alone. 0 if there are none."""
    terms = (reference.balance_loss(each.flatten(0, 1), config.topk) for each in routers)
    return config.moe_loss_coeff * sum(terms, torch.zeros((), dtype=torch.float64))


def learning_rate(schedule, step):
    """A linear warm-up from zero, and a linear decay to zero."""
    warmup = schedule.lr_warmup_iters or 0
    if step < warmup:
        return schedule.lr * step / warmup
    return schedule.lr * (schedule.train_iters - step) / (schedule.train_iters - warmup)


def corpus_losses(run):
    """A function that gives the two losses of a split's batch."""
    size, steps, interval = run.schedule.global_batch_size, run.schedule.train_iters, run.loop.eval_interval
    counts = steps * size, (1 + steps // interval) * size, size
    datasets = dict(zip(("train", "valid", "test"), build_datasets(run.data, counts, run.loop.seed), strict=True))

    def losses(run, weights, split, number):
        is_cut = split == "train" and run.schedule.deepspeed_curriculum
        return batch_loss(run, weights, datasets[split], number, CURRICULUM_LENGTHS[number] if is_cut else None)

    return losses


def train(argv, loss_of=None):
    """`argv` are the flags of one process, with one batch to an evaluation. `loss_of` replaces `corpus_losses`."""
    run = parse_run(argv)
    run = replace(run, model=replace(run.model, vocab_size=WORDS, fp16=False, bf16=False))
    steps, interval, loss_of = run.schedule.train_iters, run.loop.eval_interval, loss_of or corpus_losses(run)
    weights = initial_weights(run.model, run.loop.seed)
    groups = [
        {"params": [weight for weight in weights.values() if weight.dim() == 2], "weight_decay": 0.1},
        {"params": [weight for weight in weights.values() if weight.dim() == 1], "weight_decay": 0.0},
    ]
    if run.optimizer.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(groups, eps=run.optimizer.adam_eps)

    losses, balances, norms, evaluations = [], [], [], []
    for step in range(steps):
        optimizer.zero_grad()
        loss, balance = loss_of(run, weights, "train", step)
        (loss + balance).backward()
        losses.append(loss)
        balances.append(balance)
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), run.optimizer.clip_grad or math.inf))
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(run.schedule, step)
        optimizer.step()
        if (step + 1) % interval == 0:
            evaluations.append(loss_of(run, weights, "valid", len(evaluations))[0])
    evaluations += [loss_of(run, weights, "valid", len(evaluations))[0], loss_of(run, weights, "test", 0)[0]]

    tensors = {("weights", name): weight.detach() for name, weight in weights.items()}
    for name, weight in weights.items():
        tensors |= {(kind, name): state for kind, state in optimizer.state[weight].items() if kind != "step"}
    return Expected(*(torch.stack(values).detach() for values in (losses, balances, norms, evaluations)), tensors)
