"""Makes the manual's small install from the wheel, with the manual's commands, and runs uses.py in it.

python -m tests.small_install.install FOLDER [--page PAGE]
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

from tests.small_install import uses
from tests.small_install.samples import write_samples

ROOT = Path(__file__).parents[2]
TITLE = "## A small install\n"
# The manual's sizes may be this far below the truth, since they follow other projects' releases.
SLACK = 1.25


def read_section(page):
    _, found, rest = page.read_text().partition(TITLE)
    assert found, f"{page} lacks the section {TITLE}"
    return rest.partition("\n## ")[0]


def check_requirements(commands):
    """A package that kimectl declares is asked for in the same words."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["text"]
    by_name = {re.match(r"[\w-]+", each)[0]: each for each in declared}
    for word in shlex.split(commands):
        wanted = by_name.get(re.match(r"[\w.-]+", word)[0], word)
        assert word == wanted, f"the manual installs {word}, but pyproject.toml has {wanted}"


def install(commands, python, wheel):
    """With this environment's pip, so that the new one holds only what the commands bring."""
    for line in commands.splitlines():
        program, *words = (wheel if word == "." else word for word in shlex.split(line))
        options = ("--python", python, "--quiet", "--disable-pip-version-check")
        subprocess.run([sys.executable, "-m", program, *options, *words], check=True)


def megabytes(folder):
    return sum(path.lstat().st_blocks * 512 for path in folder.rglob("*")) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--page", type=Path, default=ROOT / "docs/runtime.md")
    options = parser.parse_args()
    section, folder = read_section(options.page), options.folder.absolute()
    blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    claims = [int(size) for size in re.findall(r"(\d+) MB", section)]
    if (folder / "pyvenv.cfg").exists():
        shutil.rmtree(folder)
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    # Neither the checkout nor a GPU is in sight.
    os.environ.pop("PYTHONPATH", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        build = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", work, ROOT]
        subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
        write_samples(work)
        for stage, commands, claim in zip(uses.STAGES, blocks, claims, strict=True):
            check_requirements(commands)
            before = megabytes(folder)
            install(commands, python, next(work.glob("*.whl")))
            size = megabytes(folder) - before
            uses.record(stage, work)
            subprocess.run([python, "-I", "-B", uses.__file__, stage, work], check=True, cwd=work)
            print(f"{stage} work with {size:.0f} MB more; the manual says {claim}")
            assert size <= SLACK * claim, "the install has outgrown the manual's figure"


if __name__ == "__main__":
    main()
