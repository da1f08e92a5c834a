"""Plain products and convolutions to measure: those that a CSV file lists, and those drawn from a seed."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path
from random import Random

from kimectl.dtypes import DType
from kimectl.errors import InputError
from kimectl.files import file_error
from kimectl.spec.model import Spec
from kimectl.spec.product import convolution_spec, product_spec

_PRODUCT = ("m", "n", "k")
_CONVOLUTION = ("batch", "side", "channels", "filters", "taps", "stride")
_MOST_ROWS = 10_000


def read_shapes(
    path: Path, dtype: DType = DType.BF16, directions: Sequence[str] = ("forward",)
) -> list[Spec]:
    try:
        columns, rows = _read_rows(path)
        if columns == _PRODUCT:
            return [product_spec(m, n, k, dtype) for m, n, k in rows]
        return [convolution_spec(row, direction, dtype) for direction in directions for row in rows]
    except OSError as error:
        raise file_error("read", path, error) from None
    except (InputError, UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _read_rows(path: Path) -> tuple[tuple[str, ...], list[tuple[int, ...]]]:
    shapes = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(file)
        header = [name.strip().lower() for name in next(rows, [])]
        columns = next((names for names in (_CONVOLUTION, _PRODUCT) if set(names) <= set(header)), None)
        if not columns:
            raise InputError(
                f"the first row must name the columns {_listed(_PRODUCT)}, or {_listed(_CONVOLUTION)}, "
                "with commas between them"
            )
        for row in filter(lambda cells: "".join(cells).strip(), rows):
            place, cells = f"line {rows.line_num}", dict(zip(header, row, strict=False))
            if "".join(row[len(header) :]).strip():  # such as 4,096
                raise InputError(f"{place}: there are {len(row)} cells under {len(header)} headings")
            sizes = [cells.get(name, "").strip() for name in columns]
            if not all(size.isdecimal() and len(size) <= 10 for size in sizes):
                raise InputError(f"{place}: {_listed(columns)} must be whole numbers, not {sizes}")
            shapes.append(tuple(map(int, sizes)))
            if 0 in shapes[-1]:
                raise InputError(f"{place}: a size of 0 leaves nothing to time")
            if len(shapes) > _MOST_ROWS:
                raise InputError(f"it may list at most {_MOST_ROWS:,} shapes")
    if not shapes:
        raise InputError(f"it lists no {'products' if columns == _PRODUCT else 'convolutions'}")
    return columns, list(dict.fromkeys(shapes))


def random_products(seed: int, count: int = 30) -> list[tuple[int, int, int]]:
    """Log-uniform M from 1 to 8192, and N and K from 256 to 32768.

    In a third of them neither N nor K is a multiple of 64, and in a third of those neither is one of 8.
    """
    random = Random(seed)

    def draw(low: int, high: int, step: int, avoided: int = 0) -> int:
        while True:
            size = step * round(math.exp(random.uniform(math.log(low), math.log(high))) / step)
            if not avoided or size % avoided:
                return size

    rules = [(64, 0) if index % 3 else (8, 64) if index % 9 else (1, 8) for index in range(1, count + 1)]
    return sorted((draw(1, 8192, 1), draw(256, 32768, *rule), draw(256, 32768, *rule)) for rule in rules)
