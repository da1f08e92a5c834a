"""A plan's file read as docs/plan-format.md says, with none of kimectl's code."""

import hashlib
import json
from importlib.resources import files

from jsonschema import Draft202012Validator
from safetensors import safe_open

SCHEMA = json.loads(files("kimectl.plan").joinpath("schema.json").read_text(encoding="utf-8"))
VALIDATOR = Draft202012Validator(SCHEMA)


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def manifest_of(path):
    return json.loads(metadata_of(path)["manifest"])


def spelled_out(program):
    """A program of format 2, as format 1 has it."""

    def named(launch, row):
        names = {str(number): name for number, name in enumerate(program["names"][row][1:])}
        arguments = [
            each | {key: names.get(each[key], each[key]) for key in each.keys() & {"buffer", "over"}}
            for each in launch["arguments"]
        ]
        return launch | {"arguments": arguments}

    def launch(use):
        return named(program["launches"][use[0]], use[1])

    def step(use):
        described = program["steps"][use[0]]
        return described | {"line": program["names"][use[1]][0], "launch": named(described["launch"], use[1])}

    def record(kind, *row):
        return {
            item["title"]: value
            for item, value in zip(SCHEMA["$defs"][kind]["prefixItems"], row, strict=True)
        }

    slots = [record("Slot", *row[:4], *map(launch, row[4:])) for row in program["slots"]]
    folds = [record("Fold", *row[:3], launch(row[3])) for row in program["folds"]]
    buckets = [
        each
        | {
            "steps": [*map(step, each["steps"])],
            "buffers": [record("BufferRow", *row) for row in each["buffers"]],
        }
        for each in program["buckets"]
    ]
    optional = {"folds": folds, "movers": program.get("movers")}
    whole = {"arch": program["arch"], "kernels": program["kernels"], "slots": slots, "buckets": buckets}
    return whole | {name: value for name, value in optional.items() if value}


def without(record, *names):
    return {name: value for name, value in record.items() if name not in names}


def neutral(block):
    weights = {
        name: dict(sorted(without(each, "from", "ignore").items()))
        if isinstance(each, dict)
        else {"shape": each}
        for name, each in (block.get("weights") or {}).items()
    }
    ops = {
        name: neutral(each) if isinstance(each, dict) else each
        for name, each in (block.get("ops") or {}).items()
    }
    return dict(sorted((block | {"weights": weights, "ops": ops}).items()))


def key_of(path):
    manifest = manifest_of(path)
    plan = without(manifest["plan"], "dims_as_written", "state_dims", "versions")
    if metadata_of(path)["kimectl_format"] == "2":
        plan["programs"] = list(map(spelled_out, plan["programs"]))
    for program in plan["programs"]:
        for kernel in program["kernels"]:
            cubin = manifest["sha256"][f"kernels/{program['arch']}/{kernel['name']}/cubin"]
            kernel.update(cubin=cubin, source="", ptx="")
    plan["weights"] = [without(each, "ignore", "adapted") | {"source": ""} for each in plan["weights"]]
    dims = {
        name: sizes for name, sizes in (plan["spec"].get("dims") or {}).items() if isinstance(sizes, list)
    }
    plan["spec"] = neutral(plan["spec"] | {"dims": dims})
    fields = list(plan.items())
    fields.insert(list(plan).index("programs") + 1, ("values", {}))
    return hashlib.sha256(json.dumps(dict(fields)).encode()).hexdigest()
