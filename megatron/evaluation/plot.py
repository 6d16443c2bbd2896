"""Draws evaluations: their losses in one panel, and a grid of passkey retrieval for each."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from megatron.evaluation.results import Results, Retrieval


def draw(evaluations: Sequence[Results]) -> Figure:
    has_loss = any(each.loss for each in evaluations)
    grids = [(each.label, each.passkey) for each in evaluations if each.passkey]
    count = has_loss + len(grids)
    figure = Figure(figsize=(max(7, 5 * count), 4), layout="constrained")
    panels = iter(figure.subplots(1, count, squeeze=False)[0])
    if has_loss:
        _draw_losses(next(panels), evaluations)
    for axes, (label, passkey) in zip(panels, grids, strict=True):
        _draw_retrieval(axes, label, passkey)
    return figure


def _draw_losses(axes: Axes, evaluations: Sequence[Results]) -> None:
    lines, labels = [], []
    for each in evaluations:
        if each.loss:
            middles = [(bucket.first + bucket.last) / 2 for bucket in each.loss.buckets]
            lines += axes.plot(middles, [bucket.loss for bucket in each.loss.buckets], marker="o", markersize=4)
            labels.append(each.label)
    axes.set(title="Loss by position", xlabel="Position", ylabel="Loss (nats)")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    for text in axes.legend(lines, labels).get_texts():
        text.set_parse_math(False)  # a label's dollar signs are text


def _draw_retrieval(axes: Axes, label: str, passkey: Retrieval) -> None:
    columns = list(passkey.by_length.values())
    shares = [[cell.right / cell.trials for cell in row] for row in zip(*columns, strict=True)]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for x, cells in enumerate(columns):
        for y, cell in enumerate(cells):
            colour = "white" if shares[y][x] > 0.5 else "black"
            axes.text(x, y, f"{cell.right}/{cell.trials}", ha="center", va="center", color=colour)
    axes.set_xticks(range(len(columns)), [f"{length:,}" for length in passkey.by_length])
    axes.set_yticks(range(len(shares)), [f"{depth:g}" for depth in passkey.depths])
    axes.set(xlabel="Length", ylabel="Depth of the key")
    axes.set_title(f"Passkeys retrieved\n{label}", parse_math=False)
