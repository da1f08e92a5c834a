"""kimectl, installed outside the checkout. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation")


def run(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    """Built from the source distribution, so that both must be complete."""
    run(sys.executable, "-m", "build", "--no-isolation", source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "."), (*identity, "commit", "-m", "Start")):
        run("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_compiles_and_runs_a_spec(tmp_path, package):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("kimectl", "kernels", "plans"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(*PIP, "--target", site, package(source))
    shutil.rmtree(source)

    environment = os.environ | {"PYTHONPATH": str(site), "KIMECTL_CACHE": str(tmp_path / "cache")}
    options, command = {"cwd": tmp_path, "env": environment}, site / "bin/kimectl"
    found = run(sys.executable, "-c", "from kimectl.base.files import KERNELS; print(KERNELS)", **options)
    assert Path(found.strip()).is_relative_to(site)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "kimectl"}
    assert (site / "kimectl/plan/schema.json").is_file()
    run(command, "init", "ffn.yaml", "--template", "bert-ffn", **options)
    run(command, "compile", "ffn.yaml", "--set", "tokens=4,", **options)
    assert "[4, 768]" in run(command, "run", "ffn.kime", "--device", "cpu", "--check", **options)
    run(command, "export", "ffn.kime", "-o", "ffn", **options)
    assert all(
        (tmp_path / "ffn" / name).is_file() for name in ("CMakeLists.txt", "src/driver.h", "src/plan.c")
    )
