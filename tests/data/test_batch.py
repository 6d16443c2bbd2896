from itertools import product

import pytest
import torch

from megatron.config.run import DataConfig
from megatron.data.batch import make_batch

EOD = 0


def count_through(row):
    """Each token's position in its document, and its document."""
    position, document = 0, 1
    for token in row:
        yield position, document
        position, document = (0, document + 1) if token == EOD else (position + 1, document)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize(("positions", "attention", "loss"), list(product([False, True], repeat=3)))
def test_eod_belongs_to_the_document_that_it_ends(positions, attention, loss, device):
    text = torch.tensor(list(product([EOD, 5], repeat=7)), device=device)  # every placing of EOD
    config = DataConfig(seq_length=6, reset_position_ids=positions, reset_attention_mask=attention, eod_mask_loss=loss)
    batch = make_batch(text, config, EOD)
    rows = text[:, :-1].tolist()
    expected = torch.tensor([list(count_through(row)) for row in rows], device=device)

    assert (batch.tokens.tolist(), batch.labels.tolist()) == (rows, text[:, 1:].tolist())
    weights = [[float(not (loss and token == EOD)) for token in row] for row in rows]
    torch.testing.assert_close(batch.loss_mask, torch.tensor(weights, device=device))
    torch.testing.assert_close(batch.position_ids, expected[..., 0] if positions else None)
    torch.testing.assert_close(batch.attention_mask, expected[..., 1] if attention else None)
