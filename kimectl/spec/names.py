"""The `names` section: what callers call an input or an output, where that need be no identifier."""

import re
from collections import Counter
from dataclasses import replace

from kimectl.base.errors import suggest
from kimectl.spec import limits
from kimectl.spec.entry import Entry
from kimectl.spec.model import Spec

# The plan's own buffers, lists of lines and the command line give these characters a meaning.
OUTER_NAME = re.compile(rf"[^\s$@,=]{{1,{limits.NAME_CHARACTERS}}}")


def with_outer_names(spec: Spec, section: Entry) -> Spec:
    if not (entries := section.mapping()):
        return spec
    given = [each.name for each in (*spec.inputs, *spec.outputs)]
    names = {key: entry.label("a name") for key, entry in entries.items()}

    def outer(name: str) -> str:
        return names.get(name, name)

    aliases = (alias for weight in spec.weights for alias in weight.aliases)
    uses = Counter(map(outer, {*spec.graph.buffers, *aliases}))
    for key, entry in entries.items():
        if key not in given:
            raise entry.error(f"{key[:60]!r} is neither an input nor an output{suggest(key[:60], given)}")
        if not OUTER_NAME.fullmatch(names[key]):
            raise entry.error(
                f"{names[key][:60]!r} is not a name: use up to {limits.NAME_CHARACTERS} characters, "
                "with no space and none of $ @ , ="
            )
        if uses[names[key]] > 1:
            raise entry.error(f"the name '{names[key]}' is also that of another tensor or line")
    graph = spec.graph.with_operands(lambda each: replace(each, buffer=outer(each.buffer)))
    lines = tuple(replace(each, line=outer(each.line)) for each in graph.definitions)
    return replace(
        spec,
        inputs=tuple(replace(each, name=outer(each.name)) for each in spec.inputs),
        outputs=tuple(replace(each, name=outer(each.name)) for each in spec.outputs),
        graph=replace(graph, definitions=lines, outputs=tuple(map(outer, graph.outputs))),
    )
