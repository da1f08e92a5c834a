"""The `ranges` section: the sizes of a dim for which a spec's lines are right."""

from kimectl.base.errors import suggest
from kimectl.base.sizes import Condition
from kimectl.spec import limits
from kimectl.spec.arithmetic import read_integer
from kimectl.spec.declarations import Dims
from kimectl.spec.entry import Entry

RANGE_KEYS = ("min", "max")


def check_ranges(section: Entry, dims: Dims) -> list[Condition]:
    """Refuses a size or a bucket outside its range. What is left for each call to meet is returned."""
    conditions = []
    for name, entry in section.named().items():
        if name not in dims.bucketed and name not in dims.fixed:
            known = suggest(name, [*dims.bucketed, *dims.fixed])
            raise entry.error(f"'{name}' is neither a fixed nor a bucketed dim{known}")
        low, high = (
            None if end.value is None else read_integer(end, {}, 1, limits.SIZE)
            for end in entry.fields(RANGE_KEYS, ()).values()
        )
        low = low or 1
        for size in dims.bucketed.get(name) or [dims.fixed[name]]:
            if not low <= size <= (high or size):
                span = f"from {low} to {high}" if high else f"from {low} up"
                raise entry.error(
                    f"the spec holds for '{name}' {span}, so it cannot be {size}; "
                    "if it was written from a model, import that again with this size"
                )
        if low > 1 and name in dims.bucketed:
            conditions.append(Condition(("<=", low, name), f"it holds only for {name} from {low} up"))
    return conditions
