"""Against files that Megatron-DeepSpeed itself wrote."""

import json
from pathlib import Path

import pytest

from megatron.data.corpus import Corpus
from megatron.data.gpt_dataset import SPLITS, build_train_valid_test_datasets

DATA = Path(__file__).resolve().parents[3] / "shared/upstream/data"

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason=f"Megatron-DeepSpeed's sample datasets are not in {DATA}")


@pytest.mark.parametrize("name", ["one_epoch", "separate_last_epoch", "joint_last_epoch", "blend"])
def test_sample_order_is_upstreams(name, tmp_path):
    (case,) = [case for case in json.loads((DATA / "gpt_samples.json").read_text()) if case["name"] == name]
    paths = [str(DATA / word) if word.endswith("document") else word for word in case["data_path"]]
    datasets = build_train_valid_test_datasets(
        paths, "mmap", case["split"], case["num_samples"], case["seq_length"], case["seed"], data_cache_path=tmp_path
    )
    for split, dataset in zip(SPLITS, datasets, strict=True):
        expected = case[split]
        samples = [sample["text"].tolist() for sample in dataset]
        assert len(dataset) == len(samples) == expected.pop("len")
        assert samples[:16] == expected.pop("first")
        assert samples[-1] == expected.pop("last")
        assert {array: getattr(dataset, array).tolist() for array in expected} == expected


@pytest.mark.parametrize(
    ("name", "field"),
    [("a_text_document", "documents"), ("b_int32", "documents"), ("a_eod_text_document", "intended_documents")],
)
def test_upstreams_datasets_read_as_they_were_meant(name, field):
    corpus = Corpus(str(DATA / name))
    expected = json.loads((DATA / f"{name}.docs.json").read_text())[field]
    assert [corpus.read(sequence).tolist() for sequence in range(len(corpus.lengths))] == expected
