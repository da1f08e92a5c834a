"""A mistaken name is refused before it costs a file."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

import kimectl
from kimectl.base.errors import InputError
from kimectl.base.files import write_file
from kimectl.base.records import to_data
from kimectl.bench.export import write_csv
from kimectl.bench.page import write_html
from kimectl.bench.report import write_report
from kimectl.bench.serving import Serving
from kimectl.cli import outputs
from kimectl.cli.app import app
from kimectl.gate.outputs import as_json, as_junit, as_markdown
from kimectl.gate.verdicts import Check, Judgement, Verdict
from kimectl.profile.breakdown import Profile, write_profile, write_trace
from kimectl.profile.page import write_html as write_profile_page
from kimectl.tensorio.safetensors import write_tensors
from tests.conftest import ROOT
from tests.host.sample_plans import sample_plan, sample_tensors
from tests.host.synthetic_reports import golden


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("init bert-ffn", "ends in .yaml; give a template with --template"),
        ("init model/model.safetensors --force", "a checkpoint with --weights"),
        ("init new.yaml --weights someone/model-1.5b", "`hf download someone/model-1.5b`"),
        ("init new.yaml --weights absent/model.safetensors", "No such file or directory$"),
        ("init new.yaml --weights model/absent", "No such file or directory$"),
        ("compile spec.yaml -o spec.cubin", "a plan is not a .cubin file"),
        ("compile spec.yaml --weights ''", "path is empty"),
        ("compile spec.yaml --weights model -o model/model.safetensors", "it is the input"),
        ("refit a.kime --weights model -o model/model.safetensors", "it is the input"),
        ("refit a.kime --strip -o spec.yaml", "a plan is not a .yaml file"),
        ("run a.kime --device cpu -o y.npz", "saved as safetensors"),
        *(
            (line, "it names a folder")
            for line in (
                "init new.yaml/",
                "compile spec.yaml -o out/",
                "compile spec.yaml --tune --lock locks/",
                "refit a.kime --strip -o out/.",
                "run a.kime --device cpu -o out/",
                *(f"bench a.kime --{option} out/" for option in ("json", "csv", "html")),
                "profile a.kime --trace out/",
                *(f"gate a.kime a.kime --static --{option} out/" for option in ("json", "junit", "markdown")),
            )
        ),
        *(
            (
                f"{line} {name}",
                "would be lost|a report is not|since|no output or line of|is the input|named twice",
            )
            for name in ("model/model.safetensors", "model/config.json", "notes.md", "soft", "hard")
            for line in (
                "compile spec.yaml -o",
                "refit a.kime --strip -o",
                "run a.kime --device cpu -o",
                *(f"bench a.kime --{option}" for option in ("json", "csv", "html", "serving --json")),
                *(f"profile a.kime --{option}" for option in ("json", "trace", "html")),
                *(f"gate a.kime a.kime --static --{option}" for option in ("json", "junit", "markdown")),
            )
            if not (name.endswith(".json") and line.endswith("-o"))
        ),
        ("compile spec.yaml --weights model -o hard", "it is the input"),
        ("compile spec.yaml --lock new -o new", "it is the input"),
        ("compile spec.yaml --tune --lock notes.md/a.lock", "cannot write notes.md/a.lock"),
        ("compile spec.yaml --lock model/config.json", "not a usable lock file"),
        ("compile k.cu -o mine.ptx", "it is not a compiler's PTX"),
        ("compile k.cu -o link.cubin", "it is not a cubin"),
        ("bench --json spec.yaml a.kime", "a report is not a .yaml file"),
        ("profile --json a.kime spec.yaml", "a report is not a .kime file"),
        ("gate a.kime a.kime --json spec.yaml/gate.json", "cannot write spec.yaml/gate.json"),
    ],
)
def test_it_changes_no_file(tmp_path, monkeypatch, write_spec, line, message):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    monkeypatch.chdir(tmp_path)
    write_spec(inputs={"x": [8]}, weights={"w": [8]}, ops={"y": "x * w"})
    document = {"dtype": "f16", "inputs": {"x": [8]}, "ops": {"y": "x * 2"}}  # `run` reads its lines
    replace(sample_plan(), spec=document).save("a.kime")
    write_tensors("model/model.safetensors", sample_tensors())
    for name in ("model/config.json", "notes.md", "mine.ptx", "k.cu"):
        Path(name).write_text('{"format": 1}')
    Path("soft").symlink_to("model/model.safetensors")
    Path("hard").hardlink_to("model/model.safetensors")
    Path("link.cubin").symlink_to("a.kime")
    before = files()
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, line, catch_exceptions=False)
    assert files() == before


def test_each_kind_of_report_replaces_its_own_kind_only(tmp_path):
    bench, judgement = golden(), Judgement("static", None, (Check("a", {}, "case", Verdict.PASS),))
    profile = Profile(bench.environment, bench.ceilings, ())
    serving = Serving("a", "key", "gpu", "driver", {}, 1, 0, ())
    writers = {
        outputs.BENCH_JSON: partial(write_report, bench),
        outputs.BENCH_CSV: partial(write_csv, bench),
        outputs.BENCH_HTML: partial(write_html, bench),
        outputs.PROFILE_JSON: partial(write_profile, profile),
        outputs.PROFILE_HTML: partial(write_profile_page, profile),
        outputs.TRACE_JSON: partial(write_trace, profile),
        outputs.SERVING_JSON: partial(write_file, content=json.dumps(to_data(serving))),
        outputs.GATE_JSON: partial(write_file, content=as_json(judgement)),
        outputs.GATE_JUNIT: partial(write_file, content=as_junit(judgement)),
        outputs.GATE_MARKDOWN: partial(write_file, content=as_markdown(judgement)),
    }
    for kind, write in writers.items():
        write(tmp_path / "report")
        assert [each for each in writers if each.holds(tmp_path / "report")] == [kind]
    assert outputs.BENCH_JSON.holds(ROOT / "tests/golden/synthetic-report.json")
    (tmp_path / "empty").touch()
    outputs.check_reports([(tmp_path / "empty", outputs.GATE_MARKDOWN)], [])


@pytest.mark.parametrize("path", [None, True, {"w": 1}, "a\0b"])
def test_python_refuses_what_is_no_path(write_spec, path):
    spec = write_spec(inputs={"x": [8]}, weights={"w": [8]}, ops={"y": "x * w"})
    calls = [kimectl.load, kimectl.compile_kernel, sample_plan().save]
    if not isinstance(path, dict):
        calls.append(kimectl.compile)
    if path is not None:
        calls.append(lambda weights: kimectl.compile(spec, weights=weights))
    for call in calls:
        with pytest.raises(InputError, match="the path of a"):
            call(path)
