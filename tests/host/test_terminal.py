"""Text from users' files reaches the terminal as text."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import pytest

from kimectl.cli import main
from kimectl.tensorio.safetensors import write_tensors
from tests.conftest import ROOT
from tests.host.sample_plans import sample_plan, sample_tensors

NAME = "a\x1b[2J\x1b]0;title\x07\r\x08\x9b\u202ez"
SPELLED = r"a\x1b[2J\x1b]0;title\x07\r\x08\x9b\u202ez"


@pytest.mark.parametrize(
    "words",
    [
        ["inspect", "named.kime"],
        ["inspect", "named.kime", "--source", "gemm"],
        ["gate", "named.kime", "named.kime", "--static"],
        ["refit", "named.kime", "--weights", "model.safetensors"],
        ["inspect", NAME],
        ["compile", "spec.yaml", "--lock", "named.lock", "--arch", "sm_90a"],
    ],
    ids=ascii,
)
def test_a_command_spells_control_characters_out(cli, tmp_path, write_spec, words):
    plan = sample_plan(stripped=True)
    program = plan.programs[0]
    program = replace(program, kernels=tuple(replace(each, source=NAME) for each in program.kernels))
    weights = (replace(plan.weights[0], source=NAME), *plan.weights[1:])
    replace(plan, name=NAME, weights=weights, programs=(program,)).save(tmp_path / "named.kime")
    write_tensors(
        tmp_path / "model.safetensors",
        {name: array for name, array in sample_tensors().items() if name != "scale"},
    )
    write_spec(inputs={"x": [8]}, ops={"y": "x + x"})
    entry = dict.fromkeys(("line", "bucket", "task", "gpu", "choice", "cubin"), NAME) | {"arch": "sm_90a"}
    (tmp_path / "named.lock").write_text(json.dumps({"format": 1, "choices": [entry]}))
    done = cli(*words)
    said = done.stdout + done.stderr
    assert SPELLED in said and said.replace("\n", "").isprintable()


def test_ordinary_text_is_unchanged(capsys):
    text = "µs → é\tnext\r\n\u00a0\\x1b\n"
    main(lambda: print(text, end=""))
    assert capsys.readouterr().out == text


def test_a_terminal_gets_our_styles_and_bars_but_no_control_character_of_a_name():
    script = f"""
from kimectl.cli import main
from kimectl.cli.console import print_table, warn
from kimectl.cli.console import progress_bars

def program():
    with progress_bars() as progress:
        progress({NAME!r}, 1, 2)
        warn({NAME!r})
    print_table({NAME!r}, [{NAME!r}], [[{NAME!r}]])

main(program)
"""
    ours, theirs = pty.openpty()
    environment = {"PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "200", "PYTHONUTF8": "1"}
    with subprocess.Popen([sys.executable, "-c", script], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        said = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # EIO is its end
            while part := terminal.read(4096):
                said += part
    text = said.decode()
    assert f"warning: {SPELLED}" in text and f"\x1b[1m{SPELLED}" in text and "1/2" in text
    assert not re.search(r"\x1b\[2J|\x1b\]|[\x07\x08\x9b\u202e]", text)
