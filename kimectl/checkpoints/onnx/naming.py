"""Names for an ONNX file's weights that another export of the same model gives them too.

An exporter keeps the names of most parameters. Those that it transposes or folds get names such as
`onnx::MatMul_787`, which in another export may mean another matrix. It also stores equal tensors once. So
each use of a tensor is named apart, by the first of these that applies:

1. the parameter's own name;
2. for the matrix of a linear layer, that of the parameter that it is the transpose of;
3. `folded_weight` or `folded_bias` in its layer;
4. its place in the graph, with a hash of the graph, which no other graph shares.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from kimectl.checkpoints.onnx.kinds import LAYERS, NORMS, Kinds
from kimectl.checkpoints.onnx.uses import SCOPES, Use, Walk, scope_of
from kimectl.tensorio.mapped import LazyTensor, fetch
from kimectl.tensorio.onnx_file import OnnxFile

_PARAMETERS = ("", "weight", "bias", "running_mean", "running_var")  # by a layer's or a norm's input
_CLASSES = "pkg.torch.onnx.class_hierarchy"
_IN_LINEAR = {"MatMul", "Add", "Cast"}
_IN_EMBEDDING = {"Gather", "Cast"}


@dataclass(frozen=True)
class Name:
    text: str
    transposed: bool = False  # the file holds the transpose of the tensor that has this name
    alias: str = ""  # the name that it would have, were it not tied to another

    def tensor(self, use: Use) -> LazyTensor:
        stored = use.tensor
        if not self.transposed:
            return stored
        return replace(stored, shape=stored.shape[::-1], load=lambda: stored.load().T)


def are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    if first is second or (first.shape, first.dtype) != (second.shape, second.dtype):
        return first is second
    a, b = np.atleast_1d(first.load(), second.load())
    return np.array_equal(fetch(a[:1]), fetch(b[:1])) and np.array_equal(fetch(a), fetch(b))


def _joined(layer: str, leaf: str) -> str:
    return f"{layer}.{leaf}" if layer else leaf


def name_weights(file: OnnxFile, walk: Walk) -> dict[Use, Name]:
    """The uses that are left out are of constants."""
    return _Naming(file, walk).names


class _Naming:
    def __init__(self, file: OnnxFile, walk: Walk) -> None:
        self._kinds, self._walk = Kinds(file, walk), walk
        uses = [use for use in walk.uses if self._kinds.is_weight(use)]
        self._by_place = {(use.node, use.index): use for use in uses}
        self._sharing: dict[ir.Value, list[Use]] = defaultdict(list)
        for use in uses:
            self._sharing[use.source].append(use)
        self._ops: dict[str, set[str]] = defaultdict(set)
        for node in walk.nodes:
            self._ops[scope_of(node)].add(node.op_type)
        self._tables = [use for use in uses if use.slot == ("Gather", 0) and len(use.tensor.shape) == 2]

        wishes = {use: wish for use in uses if (wish := self._wish(use))}
        claims: dict[str, list[Use]] = defaultdict(list)
        for use, wish in wishes.items():
            claims[wish.text].append(use)
        self.names: dict[Use, Name] = {}
        for first, *others in claims.values():
            wanted = wishes[first].tensor(first)
            if all(self._is_same(first, each, wishes, wanted) for each in others):
                self.names |= {use: wishes[use] for use in (first, *others)}
        self._name_by_place(use for use in uses if use not in self.names)
        self.names = {use: self._tied(use) for use in uses}

    @staticmethod
    def _is_same(first: Use, other: Use, wishes: dict[Use, Name], wanted: LazyTensor) -> bool:
        if other.source is first.source and wishes[other] == wishes[first]:
            return True
        return are_equal(wanted, wishes[other].tensor(other))

    def _name_by_place(self, uses: Iterable[Use]) -> None:
        places = {use: index for index, use in enumerate(self._walk.uses)}
        given: dict[tuple[ir.Value, str], Name] = {}
        for use in uses:
            op = re.sub(r"\W", "", str(use.slot[0]), flags=re.ASCII)[:32]
            name = Name(f"{op}_{places[use]}_{self._walk.digest[:8]}")
            self.names[use] = given.setdefault((use.source, use.scope), name)

    def _wish(self, use: Use) -> Name | None:
        if name := self._parameter(use):
            return Name(name)
        if use.slot == ("MatMul", 1) and len(use.tensor.shape) == 2:
            name = self._linear(use)
            return Name(name, transposed=True) if name else None
        if use.slot[0] in LAYERS and use.index in (1, 2) and (matrix := self._by_place.get((use.node, 1))):
            # After folding, the newer exporter's node has the batch norm's scope, but the filter its name.
            given = self._kinds.given_name(matrix) if len(self._sharing[matrix.source]) == 1 else None
            layer = given.rpartition(".")[0] if given else self._module(matrix)
            return Name(f"{layer}.folded_{_PARAMETERS[use.index]}") if layer else None
        return None

    def _parameter(self, use: Use) -> str | None:
        if self._kinds.is_rewritten(use) or not (name := self._kinds.given_name(use)):
            return None
        # The newer exporter points every reader of equal parameters at the first, with no `Identity`.
        layer, _, leaf = name.rpartition(".")
        sharing = self._sharing[use.source]
        if not (use.node and SCOPES in use.node.metadata_props) or f"{layer}.".startswith(f"{use.scope}."):
            return name
        if use.slot == ("Gather", 0) and leaf == "weight" and self._ops[use.scope] <= _IN_EMBEDDING:
            return _joined(use.scope, leaf)  # a tied table may have the head's name
        home = next((each for each in sharing if each.scope == layer), None)
        if not (home and use.scope) or any(each.slot == ("Gather", 0) for each in sharing):
            return name
        op, index = use.slot
        if op in (*LAYERS, *NORMS, "PRelu") and 0 < index < len(_PARAMETERS):
            return _joined(use.scope, _PARAMETERS[index])
        if op == "Add" and self._ops[use.scope] <= _IN_LINEAR:
            return _joined(use.scope, "bias")
        return _joined(use.scope, leaf) if op == home.slot[0] else None

    def _module(self, use: Use) -> str:
        """Its scope, but for the older exporter's `fc_1`, which may be a second call of `fc`."""
        first = re.sub(r"_\d+$", "", use.scope)
        return first if any(each.scope == first for each in self._sharing[use.source]) else use.scope

    def _linear(self, use: Use) -> str | None:
        assert use.node
        # A layer of the model's own may have computed its matrix. Only the newer exporter names the class.
        classes = re.findall(r"'([^']*)'", str(use.node.metadata_props.get(_CLASSES, "")))
        if len(classes) > 1 and not classes[-2].startswith("torch.nn.modules."):
            return None
        readers = [each for output in use.node.outputs for each in output.uses()]
        if len(readers) == 1 and readers[0].node.op_type == "Add":
            bias = self._by_place.get((readers[0].node, 1 - readers[0].idx))
            if bias and bias.scope == use.scope and bias.tensor.shape == use.tensor.shape[1:]:
                is_own = (
                    use.scope or sum(each.aliases == bias.aliases for each in self._sharing[bias.source]) == 1
                )
                if is_own and (name := self._parameter(bias)) and name.endswith("bias"):
                    return name.removesuffix("bias") + "weight"
        return f"{self._module(use)}.weight" if use.scope and self._ops[use.scope] <= _IN_LINEAR else None

    def _tied(self, use: Use) -> Name:
        """A table of embeddings that is also a matrix of a product is one weight."""
        name = self.names[use]
        for table in self._tables:
            if table is use:
                break
            if table.source is use.source:
                return Name(self.names[table].text, alias=name.text)
            is_copy = use.slot == ("MatMul", 1) and not self._parameter(use)
            if is_copy and are_equal(table.tensor, Name("", transposed=True).tensor(use)):
                return Name(
                    self.names[table].text, transposed=True, alias=name.text if name.transposed else ""
                )
        return name
