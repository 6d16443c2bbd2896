import errno
import gzip
import json
import os
import re
import signal
import subprocess
import sys
import tracemalloc
from itertools import count, product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from megatron.cli.preprocess import main
from megatron.config.run import TokenizerConfig
from megatron.data import inputs, jsonl, writer
from megatron.data.preprocess import encode_in_order
from megatron.data.tokenizer import build_tokenizer
from megatron.errors import UsageError
from tests.data import files

ROOT = Path(__file__).resolve().parents[2]
TEXTS = ["first", "naïve\u2028☃", "", "two\nlines <|endoftext|>", "last"]
FLAGS = ["--input", "in.jsonl", "--output-prefix", "out/a", "--tokenizer-type", "ByteTokenizer", "--workers", "1"]
OUTPUT = "out/a_text_document"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inputs, "CHUNK_BYTES", 20)
    save({"text": text} for text in TEXTS)


def save(records, name="in.jsonl"):
    Path(name).write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")


def run(*flags):
    main([*(FLAGS[2:] if "--input" in flags else FLAGS), *flags])


@pytest.mark.parametrize(("partitions", "workers"), list(product("12", "13")))
def test_documents_decode_to_the_input_in_its_order(partitions, workers, capsys):
    save({"text": text} for text in TEXTS * 20)
    run("--partitions", partitions, "--workers", workers, "--append-eod")
    assert files.read(OUTPUT) == [[[*text.encode(), 256]] if text else [] for text in TEXTS * 20]
    printed = capsys.readouterr()
    assert "100%" in printed.err and f"{OUTPUT} (.bin, .idx): 100 documents" in printed.out


def test_every_key_gets_a_dataset_and_a_list_is_one_document():
    save([{"title": "t", "body": ["a", "", "bc"]}])
    run("--json-keys", "title", "body", "title", "--append-eod")
    assert files.read("out/a_title_document") == [[[116, 256]]]
    assert files.read("out/a_body_document") == [[[97], [98, 99, 256]]]


def test_a_pattern_reads_its_files_in_name_order():
    for name in "cab":
        save([{"text": name}], f"part-{name}.jsonl")
    run("--input", "part-*.jsonl")
    assert files.read(OUTPUT) == [[[97]], [[98]], [[99]]]


@pytest.mark.parametrize(("name", "pack"), [("in.jsonl", bytes), ("in.jsonl.gz", gzip.compress)])
def test_windows_line_ends_a_byte_order_mark_blank_lines_any_script_and_gzip_change_nothing(name, pack):
    texts = ["a", "नमस्ते\u2028世界 🙂\x85שלם\ufeff"]
    first, second = (json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    Path(name).write_bytes(pack(f"\ufeff{first}\r\n\r\n \r\n{second}".encode()))
    run("--input", name)
    assert files.read(OUTPUT) == [[list(text.encode())] for text in texts]


def test_a_truncated_gzip_file_is_named():
    Path("in.gz").write_bytes(gzip.compress(b'{"text": "a"}\n' * 99)[:-9])
    with pytest.raises(UsageError, match=r"cannot read in\.gz"):
        run("--input", "in.gz")
    assert files.snapshot(Path("out")) == {}


def test_ten_times_the_text_takes_the_same_memory(monkeypatch):
    monkeypatch.setattr(inputs, "CHUNK_BYTES", 2**12)
    peaks = []
    for lines in (10, 10_000, 100_000):  # the first run pays for the imports
        Path("in.jsonl").write_bytes(b'{"text": "a"}\n' * lines)
        tracemalloc.start()
        run("--workers", "1")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 90_000  # less than a byte for each added document


@pytest.mark.parametrize(("size", "token_bytes"), [(65498, 2), (65499, 4), (100000, 4)])
def test_tokens_are_as_wide_as_the_vocabulary_needs(size, token_bytes):
    save([{"text": str(size - 1)}])
    run("--tokenizer-type", "NullTokenizer", "--vocab-size", str(size), "--append-eod")
    assert files.read(OUTPUT) == [[[size - 1, size]]]
    assert Path(f"{OUTPUT}.bin").stat().st_size == 2 * token_bytes


@pytest.mark.parametrize("workers", "12")
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not JSON"),
        (b'["a"]', "not a JSON object"),
        (b'{"body": "a"}', "no key 'text', only ['body']"),
        (b'{"text": null}', "'text' is null"),
        (b'{"text": ["a", 3]}', "must be a string or a list of strings"),
        (b'{"text": "caf\xe9"}', "byte 14 is not UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
    ],
)
def test_a_bad_line_is_reported_by_number_and_the_old_output_survives(line, cause, workers):
    run()
    before = files.snapshot(Path("out"))
    Path("in.jsonl").write_bytes(b'{"text": "good"}\n\n' * 4 + line + b'\n{"text": "good"}\n')
    with pytest.raises(UsageError, match=rf"^in\.jsonl, line 9: .*{re.escape(cause)}"):
        run("--workers", workers)
    assert files.snapshot(Path("out")) == before


def test_a_disk_that_fills_at_the_last_index_publishes_nothing(monkeypatch):
    closing = mock.Mock(side_effect=[None, OSError(errno.ENOSPC, "No space left on device")])
    monkeypatch.setattr(writer.IndexWriter, "close", closing)
    save([{"first": "a", "second": "b"}])
    with pytest.raises(UsageError, match="No space left"):
        run("--json-keys", "first", "second")
    assert files.snapshot(Path("out")) == {}


def test_workers_read_only_a_few_chunks_ahead():
    encoder = jsonl.Encoder(
        build_tokenizer(TokenizerConfig(tokenizer_type="ByteTokenizer")), ["text"], False, np.uint16
    )
    numbers = count()
    results = encode_in_order(encoder, (inputs.Chunk(Path(), n, [b'{"text": "a"}']) for n in numbers), workers=2)
    next(results)
    results.close()
    assert next(numbers) < 20


def test_input_without_text_is_refused():
    save([{"text": ""}])
    with pytest.raises(UsageError, match="has no text under --json-keys text"):
        run()


@pytest.mark.parametrize(
    "flags",
    [
        "--split-sentences",
        "--dataset-impl lazy",
        "--tokenizer-type BertWordPieceLowerCase",
        "--workers 0",
        "--partitions 0",
        "--input absent.jsonl",
        "--workers 4000",
    ],
)
def test_an_option_that_cannot_work_is_refused_by_name_before_any_output(flags):
    with pytest.raises(UsageError, match=f"^{flags} "):
        run(*flags.split())
    assert not Path("out").exists()


def test_the_tool_prints_only_its_progress_and_result():
    done = subprocess.run([sys.executable, ROOT / "tools/preprocess_data.py", *FLAGS], capture_output=True, text=True)
    read = "read 5 documents from 1 file"
    assert (done.returncode, done.stdout) == (0, f"{read}\nwrote {OUTPUT} (.bin, .idx): 5 documents, 44 tokens\n")
    assert all(line.startswith(("tokenizing", "warning: the text spells")) for line in done.stderr.splitlines() if line)


def test_the_tools_start_without_torch():
    code = "import sys, megatron.cli.preprocess, megatron.cli.merge; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_sigterm_leaves_no_unfinished_files(tmp_path):
    os.mkfifo(tmp_path / "pipe.jsonl")
    command = [sys.executable, ROOT / "tools/preprocess_data.py", *FLAGS[2:], "--input", "pipe.jsonl"]
    # Opening the pipe returns once the program reads it.
    with subprocess.Popen(command, cwd=tmp_path) as process, (tmp_path / "pipe.jsonl").open("w"):
        assert any((tmp_path / "out").iterdir())
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert not any((tmp_path / "out").iterdir())
