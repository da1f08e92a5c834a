"""The README, the tutorial and the pages on models, followed step by step on real checkpoints with no GPU."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.host.test_manual import PAGES, ROOT

pytest.importorskip("huggingface_hub")

PROGRAMS = {
    "kimectl": [sys.executable, "-m", "kimectl"],
    "python": [sys.executable],
    "hf": [sys.executable, "-m", "huggingface_hub.cli.hf"],
}
ON_THE_CPU = """
import functools, kimectl
kimectl.load = functools.partial(kimectl.load, device="cpu")
kimectl.load_model = functools.partial(kimectl.load_model, device="cpu")
"""
# Errors follow the CPU's matrix library, and sizes and counts of kernels follow the cost model.
VARYING = re.compile(r"\d+\.\d+(e-\d+)?|\d+ kernels")


class Reader:
    """Types a page's blocks into an empty folder."""

    def __init__(self, folder):
        self.folder = folder

    def follow(self, page):
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE):
            if named := re.match(r"# (\w+\.\w+)\n", block):
                (self.folder / named[1]).write_text(block)
            elif language == "yaml":
                assert any(block in spec.read_text() for spec in self.folder.glob("*.yaml"))
            elif language == "python":
                self.type(shlex.join(["python", "-c", ON_THE_CPU + block]))
            elif language == "sh":
                for line in block.splitlines():
                    self.type(line)
            else:
                for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
                    self.type(line, shown)

    def type(self, line, shown=None):
        program, *words = shlex.split(line, comments=True)
        if program == "pip":
            return
        if program == "kimectl" and needs_a_gpu(words):
            status, output = self.run(program, words)
            assert status == 4 and "no GPU" in output, output
            if "--tune" not in words:
                return
            # Later steps read the plan that it would have written.
            words, shown = shlex.split(re.sub(r"--tune( --lock \S+)?", "", line))[1:], None
        status, output = self.run(program, words)
        assert status == (1 if "\nerror: " in (shown or "") else 0), f"{line}\n{output}"
        if shown is not None:
            assert steady(output) == steady(shown), f"{line}\n{output}"

    def run(self, program, words):
        paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        done = subprocess.run(
            [*PROGRAMS[program], *words],
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": paths, "COLUMNS": "110", "CUDA_VISIBLE_DEVICES": ""},
        )
        return done.returncode, done.stdout + done.stderr


def needs_a_gpu(words):
    timed = words[0] == "bench" or "--tune" in words or (words[0] == "gate" and "--static" not in words)
    return timed or (words[0] == "run" and "cpu" not in words)


def steady(output):
    return VARYING.sub("#", re.sub("─+", "", output)).split()


@pytest.fixture
def reader(tmp_path):
    yield Reader(tmp_path)
    shutil.rmtree(tmp_path)  # pytest would keep the checkpoints


def test_the_readmes_example_works_as_typed(reader):
    reader.follow("README.md")
    reader.type("kimectl run minilm.kime --text Hello --device cpu")
    reader.type("kimectl run mlp.yaml --check --device cpu")


def test_the_page_on_models_shows_what_its_commands_print(reader):
    reader.follow("docs/models.md")


def test_the_page_on_generating_works_as_typed(reader):
    reader.follow("docs/generation.md")


def test_the_tutorial_shows_what_its_commands_print(reader):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    reader.follow("docs/tutorial.md")
