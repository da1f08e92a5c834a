"""The soak's own logic, on the CPU."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import kimectl

pytest.importorskip("transformers")

from tests.perf.soak import growth, parse, soak
from tests.perf.soak_models import check_close, prepare

BRIEF = ["--device", "cpu", "--threads", "7", "--cases", "4"]


def test_a_dry_run_passes():
    command = [sys.executable, "-m", "tests.perf.soak", *BRIEF, "--seconds", "15"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("every result was right, and memory was flat\n")


@pytest.mark.parametrize(
    ("words", "failure"),
    [
        ("--plant bit", "neither set of weights"),
        ("--plant stale", "the wrong set of weights"),
        ("--plant leak --seconds 2", "the host's memory grew"),
        ("--plant hang --patience 5", "planted hung"),
    ],
)
def test_a_planted_fault_is_reported(tmp_path, words, failure):
    options = parse([*BRIEF, *words.split()])
    with ExitStack() as cleanup:
        subjects = prepare(tmp_path, "cpu", options.cases, options.threads, options.seed, cleanup)
        assert failure in "\n".join(soak(subjects, options))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1.1])
def test_a_quiet_result_must_be_close_to_the_reference(value):
    reference = np.ones((3, 8))
    check_close([reference + 1e-3], [reference])
    found = reference.copy()
    found[1, 2] = value
    with pytest.raises(kimectl.CheckError):
        check_close([found], [reference])


def test_only_growth_after_the_warm_up_counts():
    assert growth([min(second, 40) for second in range(120)]) == 0
    assert growth(list(range(120))) == 48
