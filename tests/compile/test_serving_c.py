"""The library that `bench --serving` builds, as far as it goes with no GPU."""

import pytest

from kimectl import CheckError, InputError
from kimectl.bench.serving_c import ExportedPlan

SPEC = {"dims": {"t": [4]}, "inputs": {"x": ["t", 8]}, "ops": {"y": "x + x"}}


def test_it_builds_and_passes_on_the_librarys_errors(compile_spec, tmp_path):
    exported = ExportedPlan(compile_spec(**SPEC), tmp_path / "export")
    with pytest.raises(CheckError, match=r"the export failed: .*GPU"):
        exported.time(4096, [[]])


def test_it_says_so_when_there_is_no_gcc(compile_spec, tmp_path, monkeypatch):
    plan = compile_spec(**SPEC)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="gcc is not installed"):
        ExportedPlan(plan, tmp_path / "export")
