"""A mistaken name is refused before it costs a file."""

import pytest
from typer.testing import CliRunner

import kimectl
from kimectl.cli.app import app
from kimectl.errors import InputError
from kimectl.plan.safetensors import write_tensors
from tests.host.sample_plans import sample_plan, sample_tensors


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
    sample_plan().save("a.kime")
    write_tensors("model/model.safetensors", sample_tensors())
    before = files()
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, line, catch_exceptions=False)
    assert files() == before


@pytest.mark.parametrize("path", [None, True, {"w": 1}, "a\0b"])
def test_python_refuses_what_is_no_path(write_spec, path):
    spec = write_spec(inputs={"x": [8]}, weights={"w": [8]}, ops={"y": "x * w"})
    calls = [kimectl.load, kimectl.compile, kimectl.compile_kernel, sample_plan().save]
    if path is not None:
        calls.append(lambda weights: kimectl.compile(spec, weights=weights))
    for call in calls:
        with pytest.raises(InputError, match="the path of a"):
            call(path)
