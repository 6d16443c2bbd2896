"""The wheel, installed into an environment of its own and used from another folder."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ("megatron", "ops", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE")
TRAIN = """pretrain --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 32
    --micro-batch-size 4 --train-iters 30 --lr 0.01 --eval-iters 0 --split 1 --log-interval 15 --exit-interval 15
    --tokenizer-type ByteTokenizer --data-path corpus_text_document --save run --load run --zero-stage 1"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize("has_compiler", [True, False], ids=["with a compiler", "without"])
@pytest.mark.slow
def test_the_wheel_trains_resumes_converts_and_generates(has_compiler, tmp_path):
    if has_compiler and not shutil.which("g++"):
        pytest.skip("there is no compiler")
    source, home, work = (tmp_path / name for name in ("source", "environment", "work"))
    work.mkdir()
    left_out = shutil.ignore_patterns("*.so", "__pycache__")
    source.mkdir()
    for name in SOURCES:
        copy = partial(shutil.copytree, ignore=left_out) if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, source / name)
    venv.create(home, symlinks=True)
    # The dependencies are borrowed. A path in a .pth file brings no .pth files of its own, so this checkout stays out.
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
    if not has_compiler:
        environment |= {"PATH": str(home / "bin"), "CUDA_HOME": str(home), "CC": "absent", "CXX": "absent"}

    def python(*words):
        result = subprocess.run(
            [home / "bin/python", *words], cwd=work, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    offline = "--no-index", "--no-deps", "--no-build-isolation"
    python("-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, source)
    python("-m", "pip", "install", *offline, "--ignore-installed", *tmp_path.glob("*.whl"))
    shutil.rmtree(source)
    installed = sorted(site.rglob("*"))
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"dependencies.pth", "megatron", "megatron_lockstep"}
    assert not (site / "megatron/core").exists()
    where = python("-c", "from megatron.kernels import native; print(native.__file__, native.ops is not None)")
    assert where.split() == [str(site / "megatron/kernels/native.py"), str(has_compiler)]

    def megatron(command):
        return python("-m", "megatron", *command.split())

    (work / "corpus.jsonl").write_text((json.dumps({"text": "abcdefgh" * 9}) + "\n") * 20)
    megatron("preprocess --input corpus.jsonl --output-prefix corpus --tokenizer-type ByteTokenizer")
    assert "starting from random weights" in megatron(TRAIN)
    assert "starting at iteration 15" in megatron(TRAIN)
    megatron("convert --input run --output exported --to hf")
    generated = megatron(
        "generate --load exported --tokenizer-type ByteTokenizer --prompt abc --greedy --max-new-tokens 9"
    )
    assert generated.strip() == "abcdefghabcd"
    assert sorted(site.rglob("*")) == installed, "nothing is built at start-up, so a read-only install works"
