"""ONNX's own node tests, which its wheel generates, through the importer.

`python -m tests.onnx_cases` runs them on the NumPy reference, and writes the tables in docs/onnx.md.
"""

import random
import re
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import kimectl
from kimectl.base.dtypes import find_dtype
from kimectl.checkpoints.onnx.kinds import SETTINGS
from kimectl.checkpoints.onnx.record import OnnxWeights
from kimectl.importers.onnx import read_onnx
from kimectl.importers.onnx.call import MICROSOFT
from kimectl.importers.onnx.ops import TRANSLATIONS
from kimectl.importers.onnx.reader import MALFORMED
from kimectl.importers.traced.graph import UnsupportedModel
from kimectl.importers.traced.writer import import_model
from kimectl.ir.evaluation import run_graph
from kimectl.tensorio.onnx_file import OnnxFile
from kimectl.tensorio.values import whole

PAGE = Path(__file__).parent.parent / "docs/onnx.md"
CLAIMED = {op for domain, op in TRANSLATIONS if not domain} | {"Constant", "Identity", "If"}
COMPOSED = "several ops"
# The inputs that a case gives at run time and a model would hold as constants.
_GIVEN = SETTINGS | dict.fromkeys(("ScatterND", "ScatterElements", "Scatter"), (1,)) | {"Dropout": (1, 2)}
# A case's own tolerance is for f32, but its 16-bit results were rounded at every step and ours only once.
_ROUNDINGS = {"float16": 2**-8, "bfloat16": 2**-5}
# Some cases allow no absolute error, and want log(1 + 8e-18) from a sum in f64.
_LEAST_ATOL = 2**-52


def _nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _has_type(element):
    return bool(element) and bool(find_dtype(helper.tensor_dtype_to_np_dtype(element).name))


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: list
    rtol: float
    atol: float

    @property
    def op(self):
        nodes = [
            node for node in self.model.graph.node if node.op_type != "Constant"
        ] or self.model.graph.node
        return nodes[0].op_type if len(nodes) == 1 and "_expanded" not in self.name else COMPOSED

    @property
    def is_claimed(self):
        """Whether kimectl claims all its ops, and the types of all its inputs and outputs."""
        graph = self.model.graph
        types = (each.type.tensor_type.elem_type for each in (*graph.input, *graph.output))
        return all(not node.domain and node.op_type in CLAIMED for node in _nodes(graph)) and all(
            map(_has_type, types)
        )

    @cached_property
    def prepared(self):
        """The model with its axes, shapes and the like as constants, and the inputs that are left."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        graph, settings = model.graph, set()
        for node in reversed(list(_nodes(graph))):
            settings.update(name for at, name in enumerate(node.input) if at in _GIVEN.get(node.op_type, ()))
            if settings.intersection(node.output) and node.op_type not in ("Shape", "Size"):
                settings.update(node.input)
        feed = {}
        for declared, value in zip(graph.input, self.inputs, strict=True):
            if not declared.type.HasField("tensor_type"):
                continue
            if declared.name in settings or not _array(value).size:
                graph.initializer.append(numpy_helper.from_array(_array(value), declared.name))
            else:
                feed[declared.name] = _array(value)
        if not feed:  # a plan has an input
            graph.input.append(helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, [1]))
            feed["unused"] = np.zeros(1, np.float32)
        return model, feed

    @cached_property
    def imported(self):
        weights = OnnxWeights(OnnxFile(self.prepared[0], Path(f"{self.name}.onnx")))
        return import_model(partial(read_onnx, weights))

    @property
    def feed(self):
        return {self.imported.inputs[name]: value for name, value in self.prepared[1].items()}

    def on_the_reference(self):
        spec, values = self.imported.spec, self.imported.values()
        return run_graph(
            spec.graph, self.feed | {each.name: whole(each, values[each.name]) for each in spec.weights}
        )

    def compiled(self, arch=None):
        plan = kimectl.compile(dict(self.imported.spec.document), arch=arch, warn=lambda message: None)
        return replace(plan, values=self.imported.values())

    def fault(self, results, least_atol=_LEAST_ATOL):
        """How `results`, which are by the spec's names, differ from the case's."""
        for declared, value in zip(self.model.graph.output, self.outputs, strict=True):
            found, wanted = np.asarray(results[self.imported.outputs[declared.name]]), _array(value)
            if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                return f"{declared.name} is {found.dtype} {found.shape}, not {wanted.dtype} {wanted.shape}"
            if wanted.dtype.kind in "biu":
                is_close = found == wanted
            else:
                step = _ROUNDINGS.get(wanted.dtype.name, 0)
                found, wanted = found.astype(np.float64), wanted.astype(np.float64)
                is_close = np.isclose(
                    found, wanted, max(self.rtol, step), max(self.atol, least_atol), equal_nan=True
                )
            if not is_close.all():
                return f"{declared.name} has {found[~is_close][:3]} for {wanted[~is_close][:3]}"
        return None


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        loaded = sorted(load_model_tests(kind="node"), key=lambda each: each.name)
    return [Case(each.name, each.model, *each.data_sets[0], each.rtol, each.atol) for each in loaded]


@dataclass(frozen=True)
class Outcome:
    case: Case
    refusal: str | None = None
    fault: str | None = None

    @property
    def reasons(self):
        return set(re.findall(r"^  (\S+: .*)", self.refusal or "", re.MULTILINE))


def outcome(case):
    """Any error but a refusal is a fault, and so is a refusal that a translation's own exception caused."""
    try:
        return Outcome(case, fault=case.fault(case.on_the_reference()))
    except UnsupportedModel as error:
        return (
            Outcome(case, fault=str(error)) if MALFORMED in str(error) else Outcome(case, refusal=str(error))
        )
    except Exception as error:
        return Outcome(case, fault=f"{type(error).__name__}: {error}")


def sample(per_op, seed=0):
    """So many cases of each claimed op, among those that are imported. None takes them all."""
    counts = Counter()
    for case in random.Random(seed).sample(cases(), len(cases())):
        if case.is_claimed and (per_op is None or counts[case.op] < per_op):
            with suppress(UnsupportedModel):
                counts[case.op] += bool(case.imported)
                yield case


def tables(outcomes):
    claimed = [each for each in outcomes if each.case.is_claimed]
    by_op = defaultdict(list)
    for each in claimed:
        by_op[each.case.op].append(each)
    ran = sum(not (each.refusal or each.fault) for each in claimed)
    others = [each for each in outcomes if not each.case.is_claimed]
    lines = [
        f"onnx {onnx.__version__} has {len(outcomes):,} cases, and {len(claimed):,} of them use only "
        "the ops below and types that kimectl has.",
        "",
        "| cases | run and agree | refused | wrong |",
        "| --- | --- | --- | --- |",
    ]
    for title, group in (("of those ops and types", claimed), ("others", others)):
        refused, wrong = sum(bool(each.refusal) for each in group), sum(bool(each.fault) for each in group)
        share = f" ({ran / len(claimed):.1%})" if group is claimed else ""
        lines.append(f"| {title} | {len(group) - refused - wrong:,}{share} | {refused} | {wrong} |")
    lines += ["", "| op | cases that run | why the others are refused |", "| --- | --- | --- |"]
    for op in [*sorted(CLAIMED, key=str.lower), COMPOSED]:
        group = by_op[op]
        counts = Counter(reason.partition(": ")[2] for each in group for reason in sorted(each.reasons)[:1])
        reasons = "; ".join(reason.partition(";")[0] for reason, _ in counts.most_common(2))
        count = (
            f"{sum(not (each.refusal or each.fault) for each in group)} of {len(group)}"
            if group
            else "it has none"
        )
        lines.append(
            f"| {op if op == COMPOSED else f'`{op}`'} | {count} | {reasons} |".replace("|  |", "| |")
        )
    fused = ", ".join(f"`{op}`" for domain, op in sorted(TRANSLATIONS) if domain == MICROSOFT)
    return "\n".join([*lines, "", f"In the domain `{MICROSOFT}`: {fused}.", ""])


def published():
    """The page before its tables, the tables, and the page after them."""
    return re.fullmatch(
        r"(.*<!-- ops -->\n)(.*?)(<!-- end -->.*)", PAGE.read_text("utf-8"), re.DOTALL
    ).groups()


if __name__ == "__main__":
    before, _, after = published()
    results = [outcome(case) for case in cases()]
    PAGE.write_text(before + tables(results) + after, "utf-8")
    faults = [f"{each.case.name}: {each.fault}" for each in results if each.fault]
    raise SystemExit("\n".join(faults) or 0)
