"""An export's reader of plan files, which needs no GPU: what it accepts, what it refuses, and its fuzzing."""

import hashlib
import os
import random
import re
import subprocess
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from kimectl.base.tensors import Weight
from kimectl.plan.file import read_plan
from kimectl.tensorio.safetensors import write_tensors
from kimectl.tensorio.values import ArrayValues
from tests.exported_plans import PROGRAMS, Library, Refused, Status, build, export, run
from tests.host.sample_plans import sample_plan
from tests.host.test_golden import GOLDEN

ASSETS = {"labels.json": b'["no", "yes"]', 'é "\\\n€😀': b"awkward", "empty": b""}
READER = ["plan_file", "json", "sha256", "errors", "tables", "code"]
# At a random address, a program may land in the memory that the sanitizer wants for itself.
SANITIZED = ("-g", "-no-pie", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(sample_plan(stripped=True), tmp_path_factory.mktemp("library"), "-O0")


@pytest.fixture
def path(tmp_path):
    replace(sample_plan(), assets=ASSETS).save(tmp_path / "plan.kime")
    return tmp_path / "plan.kime"


def rewrite_header(path, pattern, replacement):
    """With its length and checksum repaired."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    text, count = re.subn(pattern, replacement, content[8:end], count=1)
    assert count
    text = re.sub(rb'(?<="kimectl_checksum":")\w{64}', b"0" * 64, text)
    blank = len(text).to_bytes(8, "little") + text
    path.write_bytes(blank.replace(b"0" * 64, hashlib.sha256(blank).hexdigest().encode(), 1) + content[end:])


def drop_key(path):
    rewrite_header(path, rb'"kimectl_key":"\w+",', b"")


def test_any_file_with_the_key_is_accepted_and_gives_its_assets(library, path):
    replace(sample_plan(layer=5), assets=ASSETS).save(path)
    library.call("check_file", path)
    assert {name: library.asset(path, name) for name in ASSETS} == ASSETS
    with pytest.raises(Refused, match=r"BAD_ARGUMENT: .* has no asset 'labels'"):
        library.asset(path, "labels")


@pytest.mark.parametrize("name", ["format-1-quantized", "format-2-state"])
def test_a_file_that_states_no_key_is_known_by_its_kernels(tmp_path, name):
    path = GOLDEN / f"{name}.kime"
    assert b"kimectl_key" not in path.read_bytes()
    library = Library(read_plan(path), tmp_path, "-O0")
    library.call("check_file", path)
    for other in set(GOLDEN.glob("*.kime")) - {path}:
        with pytest.raises(Refused, match=r"FOREIGN_FILE: .* is another plan"):
            library.call("check_file", other)


def test_a_file_that_states_no_key_must_have_our_weights_too(library, path):
    drop_key(path)
    library.call("check_file", path)
    rewrite_header(path, rb'"BF16","shape":\[3,5\]', b'"BF16","shape":[5,3]')
    with pytest.raises(Refused, match="FOREIGN_FILE"):
        library.call("check_file", path)


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def replace_by_pipe(path):
    path.unlink()
    os.mkfifo(path)


SPOILERS = {
    "UNREADABLE_FILE: cannot read .*No such file": lambda path: path.unlink(),
    "UNREADABLE_FILE: .*not a regular file": replace_by_pipe,
    "FOREIGN_FILE: .* is not a plan": lambda path: path.write_bytes(b""),
    "FOREIGN_FILE: .*a checkpoint's weights": lambda path: write_tensors(path, {"w": np.ones(3)}),
    "FOREIGN_FILE: .*its key is": lambda path: replace(sample_plan(), name="other").save(path),
    "FOREIGN_FILE: .*has plan format 93": lambda path: rewrite_header(path, rb'(?<=_format":")\d', b"93"),
    "NO_WEIGHTS: .* is stripped: it has no values for 'scale'": lambda path: sample_plan().save(
        path, strip=True
    ),
    "NO_WEIGHTS: .*no values for 'w'": lambda path: replace(
        sample_plan(), values={"scale": sample_plan().values["scale"]}
    ).save(path),
    "DAMAGED_FILE: .*header fails its checksum": lambda path: flip(path, 600),
    "DAMAGED_FILE: .*header claims more": lambda path: flip(path, 7),
    "DAMAGED_FILE: .*tensor 'kernels/.*' fails its checksum": lambda path: flip(path, -1),
    "DAMAGED_FILE: .*comes twice": lambda path: rewrite_header(path, rb'"weights/w":', b'"weights/bias":'),
    "DAMAGED_FILE: .*truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "DAMAGED_FILE: .*past its end": lambda path: path.write_bytes(path.read_bytes() + b"\0"),
}


@pytest.mark.parametrize("error", SPOILERS)
def test_a_load_refuses_a_bad_file_before_it_needs_a_gpu(library, path, error):
    SPOILERS[error](path)
    with pytest.raises(Refused, match=error):
        library.load(path)


def test_a_large_file_is_verified_to_its_last_weights_last_byte(tmp_path):
    plan = sample_plan()
    more = [Weight(f"large{index}", (1100, 1000), plan.weights[2].dtype, "") for index in range(5)]
    values = {each.name: ArrayValues(each, lambda: np.ones((1100, 1000), "f4")) for each in more}
    plan = replace(plan, weights=(*plan.weights, *more), values=plan.values | values)
    plan.save(path := tmp_path / "large.kime")
    library = Library(plan, tmp_path, "-O0")
    library.call("check_file", path)
    flip(path, path.read_bytes().rindex(np.ones(8, "f4").tobytes()) + 31)
    with pytest.raises(Refused, match=r"DAMAGED_FILE: .*'weights/large4' fails its checksum"):
        library.call("check_file", path)


def test_sha256_is_right_at_every_length_with_and_without_the_processors_instructions(tmp_path):
    program = build(export(sample_plan(), tmp_path), "hashes", [], "-O2", PROGRAMS / "print_hashes.c")
    data = random.Random(0).randbytes(400)
    *digests, native, portable = subprocess.check_output(program, input=data).decode().split()
    assert digests == [hashlib.sha256(data[:length]).hexdigest() for length in range(401)]
    assert native == portable


def fuzz(project, path, rounds):
    program = build(project, "fuzz", READER, *SANITIZED, PROGRAMS / "fuzz_reader.c")
    return run(program, path, project / "mutated", rounds, errors="replace")


def test_no_mutation_upsets_the_sanitizers_or_passes_for_the_original(path, tmp_path):
    outcomes = fuzz(export(sample_plan(), tmp_path / "project"), path, 12_000)
    statuses = Counter(Status(int(line.split()[0])) for line in outcomes.split("\n")[:-1])
    assert statuses.total() == 12_000
    assert statuses.keys() == {Status.OK, Status.DAMAGED_FILE, Status.FOREIGN_FILE}
    deep_checks = (
        "header is not valid JSON",
        "manifest is not valid JSON",
        "lacks a type",
        "does not follow",
        "' has no checksum",
        "' fails its checksum",
        "not those of its key",
    )
    assert [check for check in deep_checks if check not in outcomes] == []


@pytest.mark.parametrize(
    ("source", "sound", "broken", "finding"),
    [
        (
            "json.c",
            "if (json->next < json->end) return *json->next++;",
            "if (json) return *json->next++;",
            "Sanitizer",
        ),
        (
            "plan_file.c",
            "  TRY(verify_header(file));",
            "  verify_header(file);",
            "a damaged file was accepted",
        ),
    ],
    ids=["a read past the header", "an ignored checksum"],
)
def test_the_fuzzing_finds_a_planted_bug(path, tmp_path, source, sound, broken, finding):
    project = export(sample_plan(), tmp_path / "project")
    text = (project / "src" / source).read_text()
    assert sound in text
    (project / "src" / source).write_text(text.replace(sound, broken))
    with pytest.raises(AssertionError, match=finding):
        fuzz(project, path, 1000)
