import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import kimectl
from kimectl.cli import main

ROOT = Path(__file__).parent.parent


@pytest.fixture
def write_spec(tmp_path):
    """Writes a spec, given as YAML text or as keywords, and returns its path."""

    def write(text=None, *, file="spec.yaml", **document):
        path = tmp_path / file
        path.write_text(text or yaml.safe_dump({"dtype": "bf16", **document}, sort_keys=False))
        return path

    return write


@pytest.fixture
def compile_spec(write_spec):
    """The stripped, untuned plan of a spec, given as for `write_spec`."""
    return lambda text=None, **document: kimectl.compile(write_spec(text, **document))


@pytest.fixture
def cli(tmp_path):
    """Runs the command line in a process of its own, in the test's folder."""

    def run(*words, timeout=120, **environment):
        paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        done = subprocess.run(
            [sys.executable, "-m", "kimectl", *map(str, words)],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            timeout=timeout,
            env=os.environ | {"PYTHONPATH": paths} | environment,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def run_line(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in the test's folder. It gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["kimectl", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
