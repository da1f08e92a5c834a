"""Names for an ONNX file's weights that another export of the same model gives them too.

An exporter keeps the names of most parameters. Those that it transposes or folds get names such as
`onnx::MatMul_787`, which in another export may mean another matrix. It also stores equal tensors once. So
each use of a tensor is named apart, by the first of these that applies:

1. the parameter's own name;
2. for the matrix of a linear layer, that of the parameter that it is the transpose of;
3. `folded_weight` or `folded_bias` in its layer;
4. its place in the graph, with a hash of the graph, which no other graph shares.

Where the file does not show that the tensor is that parameter unchanged, the name says so, as in
`fc.inferred_weight`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from kimectl.checkpoints.inferred import as_inferred, as_parameter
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


def _class_of(use: Use) -> str:
    """That of the module which reads it. Only the newer exporter says."""
    listed = use.node.metadata_props.get(_CLASSES, "") if use.node else ""
    return "".join(re.findall(r"'([^']*)'", str(listed))[-2:-1])


def _is_in_torch_layer(use: Use) -> bool:
    return _class_of(use).startswith("torch.nn.modules.")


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
        tied = {use: self._tied(use) for use in uses}
        doubtful = {name.text for use, name in tied.items() if self._is_tied_by_values(use, name)}
        self.names = {
            use: replace(name, text=as_inferred(name.text)) if name.text in doubtful else name
            for use, name in tied.items()
        }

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
            if not (name := self._linear(use)):
                return None
            return Name(name if self._is_transposed_only(use) else as_inferred(name), transposed=True)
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
            leaf = _PARAMETERS[index]
        elif op == "Add" and self._ops[use.scope] <= _IN_LINEAR:
            leaf = "bias"
        elif op != home.slot[0]:
            return None
        # Another kind of layer may have computed an equal tensor, as `1 + weight` gives ones.
        is_known = _is_in_torch_layer(use) or _class_of(use) == _class_of(home)
        return _joined(use.scope, leaf) if is_known else as_inferred(_joined(use.scope, leaf))

    def _is_transposed_only(self, use: Use) -> bool:
        """Whether the file shows that a matrix with a made-up name is a parameter's transpose."""
        return _is_in_torch_layer(use) and len(self._kinds.folded_from(use)) <= 1

    def _module(self, use: Use) -> str:
        """Its scope, but for the older exporter's `fc_1`, which may be a second call of `fc`."""
        first = re.sub(r"_\d+$", "", use.scope)
        return first if any(each.scope == first for each in self._sharing[use.source]) else use.scope

    def _linear(self, use: Use) -> str | None:
        assert use.node
        readers = [each for output in use.node.outputs for each in output.uses()]
        if len(readers) == 1 and readers[0].node.op_type == "Add":
            bias = self._by_place.get((readers[0].node, 1 - readers[0].idx))
            if bias and bias.scope == use.scope and bias.tensor.shape == use.tensor.shape[1:]:
                is_own = (
                    use.scope or sum(each.aliases == bias.aliases for each in self._sharing[bias.source]) == 1
                )
                if is_own and (name := self._parameter(bias)) and name.endswith("bias"):
                    return as_parameter(name).removesuffix("bias") + "weight"
        return f"{self._module(use)}.weight" if use.scope and self._ops[use.scope] <= _IN_LINEAR else None

    def _is_tied_by_values(self, use: Use, name: Name) -> bool:
        """Whether it may only have been equal to the table whose name it takes."""
        if name.text == self.names[use].text:
            return False
        if not name.transposed:
            return use.slot == ("Gather", 0)  # exporters store equal tables once
        return not any(self._kinds.folded_from(use) == [table.source.name] for table in self._tables)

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
