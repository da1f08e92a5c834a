"""The manifest's schema and its manual, against the records and the stored files."""

import dataclasses
import json
import re
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import pytest

from kimectl.base.dtypes import DType
from kimectl.base.faults import Fault
from kimectl.base.sizes import MULTIPROCESSORS, OPERATORS, evaluate
from kimectl.base.targets import TARGETS
from kimectl.base.tensors import SCHEMES
from kimectl.plan import launch, wire
from kimectl.plan.file import TEXTS, _Manifest, read_plan
from kimectl.plan.model import Kernel, Plan
from kimectl.plan.sharing import SharedProgram
from tests.manifests import SCHEMA, VALIDATOR, key_of, manifest_of

ROOT = Path(__file__).parents[2]
GOLDEN = sorted(ROOT.glob("tests/golden/*.kime"))
MANUAL = (ROOT / "docs/plan-format.md").read_text(encoding="utf-8")
DEFINITIONS = SCHEMA["$defs"]
RECORDS = {name: each for name, each in {"Manifest": SCHEMA, **DEFINITIONS}.items() if "title" in each}
# Where the manifest differs from the records: tensors hold some fields, and others have another type.
ABSENT = {Plan: ("values", "assets"), Kernel: ("cubin", *TEXTS)}
STORED_AS = {(_Manifest, "plan"): Plan, (Plan, "programs"): tuple[SharedProgram, ...]}
SCALARS = {int: "integer", float: "number", str: "string", bool: "boolean", NoneType: "null"}


class Size:
    """Ends the recursion of the hint of that name."""


def described_by_hint(hint):
    """What JSON may stand there, in a form that `described_by_schema` gives too."""
    origin, members = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return "size" if tuple[str, Size, Size] in members else ("any of", *map(described_by_hint, members))
    if origin is tuple:
        return (
            ("list", described_by_hint(members[0])) if ... in members else [*map(described_by_hint, members)]
        )
    if origin:
        return "object" if members[1] is Any else ("map", described_by_hint(members[1]))
    if not dataclasses.is_dataclass(hint):
        return {**SCALARS, DType: "dtype", Size: "size"}[hint]
    hints = get_type_hints(hint, localns={"Size": Size})
    fields = [("kind", ("constant", hint.kind), "required")] if hasattr(hint, "kind") else []
    for field in dataclasses.fields(hint):
        if field.name not in ABSENT.get(hint, ()):
            default = (
                field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            )
            default = "required" if default is dataclasses.MISSING else json.dumps(default)
            stored = STORED_AS.get((hint, field.name), hints[field.name])
            fields.append((field.name, described_by_hint(stored), default))
    return ("record", *fields)


def described_by_schema(schema):
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return name.lower() if name in ("Size", "DType") else described_by_schema(DEFINITIONS[name])
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return ("any of", *map(described_by_schema, choices))
    if "const" in schema:
        return "constant", schema["const"]
    if "properties" in schema:
        assert schema["additionalProperties"] is False
        fields = [
            (
                name,
                described_by_schema(each),
                "required" if name in schema["required"] else json.dumps(each["default"]),
            )
            for name, each in schema["properties"].items()
        ]
        return ("record", *fields)
    if "additionalProperties" in schema:
        return "map", described_by_schema(schema["additionalProperties"])
    if "prefixItems" in schema:
        assert (schema["items"], schema["minItems"]) == (False, len(schema["prefixItems"]))
        return [*map(described_by_schema, schema["prefixItems"])]
    if "items" in schema:
        item = described_by_schema(schema["items"])
        return [item] * schema["maxItems"] if "maxItems" in schema else ("list", item)
    return schema["type"]


def table(title):
    """The cells of each row of the tables in the manual's section."""
    section = MANUAL.partition(f"\n### {title}\n")[2].partition("\n#")[0]
    unlinked = re.sub(r"\[([^\]]+)\]\([^)]*\)", r"\1", section)
    rows = re.findall(r"^\|( [`\d].*)\|$", unlinked, re.MULTILINE)
    return [[cell.strip() for cell in row.split("|")] for row in rows]


def first_cells(title):
    return {word for row in table(title) for word in re.findall(r"`(.+?)`", row[0])}


def test_the_schema_has_the_records_fields_types_and_defaults():
    VALIDATOR.check_schema(SCHEMA)
    assert described_by_schema(SCHEMA) == described_by_hint(_Manifest)


def test_the_schema_has_the_codes_names():
    assert DEFINITIONS["DType"]["enum"] == [each.value for each in DType]
    assert DEFINITIONS["Size"]["prefixItems"][0]["enum"] == list(OPERATORS)
    assert set(DEFINITIONS["Program"]["properties"]["arch"]["enum"]) == set(TARGETS)
    assert DEFINITIONS["Quantization"]["properties"]["scheme"]["enum"] == list(SCHEMES)


@pytest.mark.parametrize("name", RECORDS)
def test_the_manual_defines_each_field_as_the_schema_does(name):
    record = RECORDS[name]
    fields = record.get("properties") or {each["title"]: each for each in record["prefixItems"]}
    assert all(each["description"] for each in fields.values())
    assert [(field, default, meaning) for field, _, default, meaning in table(record["title"])] == [
        (f"`{field}`", f"`{json.dumps(each['default'])}`" if "default" in each else "", each["description"])
        for field, each in fields.items()
    ]


def test_the_manual_has_every_operator_reserved_name_and_code():
    constants = [*vars(wire).values(), *vars(launch).values(), MULTIPROCESSORS, wire.given("NAME")]
    reserved = {each for each in constants if isinstance(each, str) and each.startswith("$")}
    assert first_cells("Sizes") | first_cells("Buffers") == {*OPERATORS, *reserved}
    assert table("Dtypes") == [
        [f"`{each}`", str(code), str(each.bytes), f"`{each.safetensors}`"]
        for each, code in wire.DTYPE_CODES.items()
    ]
    assert [int(row[0]) for row in table("Faults")] == list(Fault)


def test_the_manuals_sizes_have_the_values_that_it_gives():
    examples = re.findall(r'`(\["\S+", -?\d+, -?\d+\])` is (-?\d+)', MANUAL)
    assert len(examples) >= 4
    for size, value in examples:
        assert evaluate(tuple(json.loads(size)), {}) == int(value)


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_a_stored_plan_fits_the_schema_and_has_the_key_that_the_manual_gives(path, tmp_path):
    plan = read_plan(path)
    plan.save(tmp_path / "again.kime")
    VALIDATOR.validate(manifest_of(tmp_path / "again.kime"))
    assert VALIDATOR.is_valid(manifest_of(path)) == path.name.startswith("format-2")
    assert key_of(path) == key_of(tmp_path / "again.kime") == plan.key


STEP = "plan programs 0 steps 0"


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("extra", 1),
        ("sha256 other", "abc"),
        ("plan name", ...),
        ("plan programs", []),
        ("plan versions nvrtc", ...),
        ("plan versions nvcc", "13"),
        ("plan inputs 0 dtype", "f8"),
        ("plan inputs 0 shape 0", 1.5),
        ("plan weights 0 shape 0", "tokens"),
        ("plan weights 0 quantization", {"scheme": "int4", "group": 48}),
        ("plan programs 0 arch", "sm_70"),
        ("plan programs 0 kernels 0 cubin", ""),
        ("plan programs 0 slots 0 2", -1),
        ("plan programs 0 slots 0 5", ...),
        ("plan programs 0 buckets 0 steps 0", [0, 0, 0]),
        (f"{STEP} tuned", 1),
        (f"{STEP} flops", ["/", 4, 2]),
        (f"{STEP} flops", ["+", 4, ["+", 1]]),
        (f"{STEP} launch grid", [1, 1]),
        (f"{STEP} launch arguments 0", {"buffer": "0"}),
        (f"{STEP} launch arguments 0", {"kind": "Pointer", "size": 1}),
        (f"{STEP} launch arguments 0", {"kind": "Integer", "size": 1, "ctype": "i128"}),
    ],
)
def test_a_broken_manifest_does_not_fit(place, value):
    """A value of ... removes what is there."""
    record = manifest = manifest_of(ROOT / "tests/golden/format-2-versions.kime")
    *path, last = (int(word) if word.isdecimal() else word for word in place.split())
    for key in path:
        record = record[key]
    if value is ...:
        del record[last]
    else:
        record[last] = value
    assert not VALIDATOR.is_valid(manifest)
