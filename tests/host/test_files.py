"""Replacing a file while writers fail, die or overlap."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kimectl.base.errors import InputError
from kimectl.base.files import replacing, write_file

KILLED = """
import os, signal, sys
from kimectl.base.files import replacing

with replacing(sys.argv[1]) as file:
    file.write(b"half")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "old").write_text("precious")
    return tmp_path / "old"


def contents(folder):
    return sorted(path.read_text() for path in folder.iterdir())


def test_what_a_killed_writer_left_is_removed_by_the_next(path):
    for _ in range(3):
        done = subprocess.run([sys.executable, "-c", KILLED, path], cwd=Path(__file__).parents[2])
        assert (done.returncode, path.read_text()) == (-signal.SIGKILL, "precious")
        assert contents(path.parent) == ["half", "precious"]
    (left,) = path.parent.glob(".*.partial")
    left.write_text("")
    os.utime(left, (0, 0))
    write_file(path, "new")
    assert contents(path.parent) == ["new"]


@pytest.mark.parametrize("begun", [b"", b"begun, "])
def test_a_writer_at_work_is_left_alone(path, begun):
    with replacing(path) as file:
        file.write(begun)
        file.flush()
        write_file(path, "quick")
        assert path.read_text() == "quick"
        file.write(b"slow")
    assert contents(path.parent) == [f"{begun.decode()}slow"]


def test_an_interrupt_leaves_only_the_old_file(path):
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert contents(path.parent) == ["precious"]


def test_a_failed_rename_leaves_nothing(tmp_path):
    with pytest.raises(InputError, match=r"cannot write .*new"), replacing(tmp_path / "new"):
        (tmp_path / "new").mkdir()
    assert os.listdir(tmp_path) == ["new"]


def test_a_final_slash_makes_no_file(tmp_path):
    with pytest.raises(InputError, match="it names a folder"):
        write_file(f"{tmp_path}/out/", "text")
    assert os.listdir(tmp_path) == []
