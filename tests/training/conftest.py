import json
import random

import pytest

from megatron.cli import preprocess


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Short documents of runs of numbers, which a model can learn."""
    folder, rng = tmp_path_factory.mktemp("corpus"), random.Random(0)
    documents = [range(start, start + rng.randint(1, 20)) for start in rng.choices(range(80), k=400)]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": " ".join(map(str, d))}) + "\n" for d in documents))
    options = f"--input {folder}/text.jsonl --output-prefix {folder}/c --tokenizer-type NullTokenizer --vocab-size 100"
    preprocess.main([*options.split(), "--append-eod", "--workers", "1"])
    return folder / "c_text_document"
