"""What the commands import, and when. Each test needs a process that has imported nothing yet."""

import subprocess
import sys
from pathlib import Path

from megatron.cli import COMMANDS

ROOT = Path(__file__).parents[1]
LIBRARIES = {"torch", "transformers", "deepspeed", "megatron.core", "triton"}
# The flags without which a script would name those, and not the mistyped one.
REQUIRED = {
    "preprocess": "--input a --output-prefix b --tokenizer-type NullTokenizer",
    "merge": "--input a --output-prefix b",
    "convert": "--input a --output b --to hf",
    "inspect": "a",
    "checkpoint_util": "--model-type GPT --load-dir a --save-dir b",
    "deepspeed_to": "--input_folder a --output_folder b",
}
RUN_SCRIPT = f"""
import contextlib, io, runpy, sys

def ending(script, *words):
    sys.argv = [script, *words]
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        assert not {LIBRARIES} & set(sys.modules), sys.argv
        return stop.code or output.getvalue()
"""


def run_python(program):
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_help_and_a_mistyped_flag_are_answered_before_any_large_library_is_imported():
    scripts = [ROOT / "pretrain_gpt.py", *sorted(ROOT.glob("tools/**/*.py"))]
    programs = [[str(path.relative_to(ROOT))] for path in scripts]
    programs += [["megatron/__main__.py", command] for command in COMMANDS]
    lines = ["assert 'usage:' in ending('megatron/__main__.py', '--help')"]
    for program in programs:
        name = Path(program[-1]).stem
        required = " ".join(flags for start, flags in REQUIRED.items() if name.startswith(start)).split()
        lines.append(f"assert 'usage:' in ending(*{program}, '--help'), sys.argv")
        lines.append(f"assert '--mistyped' in ending(*{[*program, *required]}, '--mistyped'), sys.argv")
    lines.append("assert 'required flags are missing' in ending('pretrain_gpt.py')")
    run_python(RUN_SCRIPT + "\n".join(lines))


def test_the_index_builders_run_without_the_rest_of_megatron_core():
    run_python(f"""
import sys, numpy as np
from megatron.data.core import window_starts
starts = window_starts(np.array([3, 4], np.int32), np.array([1, 0], np.int32), seq_length=3, epochs=1, tokens=7)
assert starts.tolist() == [[0, 0], [0, 3], [1, 2]] and starts.dtype == np.int32
assert not {LIBRARIES} & set(sys.modules)
""")


def test_the_collector_rests_during_imports_and_then_collects_all_that_is_made_later():
    run_python("""
import gc, weakref
from megatron.cli.startup import importing

with importing():
    assert not gc.isenabled()
    import colorsys
assert gc.isenabled() and all(each is not vars(colorsys) for each in gc.get_objects())

class Model:
    pass

model = Model()
model.cycle, alive = model, weakref.ref(model)
with importing():
    import colorsys
del model
gc.collect()
assert alive() is None
""")
