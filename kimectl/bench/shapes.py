"""Plain products and convolutions to measure: those that a CSV file lists, and those drawn from a seed."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice, zip_longest
from pathlib import Path

from kimectl.base.dtypes import DType, parse_dtype
from kimectl.base.errors import InputError, suggest
from kimectl.base.files import read_file
from kimectl.spec.model import Spec
from kimectl.spec.product import DIRECTIONS, convolution_spec, half_window, product_spec

SHAPE_SUFFIXES = (".csv", ".tsv")

_PRODUCT = ("m", "n", "k")
_CONVOLUTION = ("batch", "side", "channels", "filters", "taps", "stride")
_OPTIONAL = {
    _CONVOLUTION: ("dtype", "direction", "groups", "padding", "dilation"),
    _PRODUCT: ("dtype", "out_dtype", "batch"),
}
_SPELLINGS = {
    **dict.fromkeys(("data_type", "datatype", "precision", "in_dtype", "input_dtype"), "dtype"),
    **dict.fromkeys(("batch_count", "batches"), "batch"),
    "output_dtype": "out_dtype",
    "group": "groups",
    "pad": "padding",
}
# A heading that ends in one of these words is over labels or results. Any other might change the work.
_REMARKS = re.compile(
    r"(.*_)?(name|label|id|index|note|comment|remark|description|tag|model|network|layer|source|gpu|date|count"
    r"|call|time|latency|[nuμm]?s|second|[gt]?flop|[gt]b|bandwidth|ratio|speedup)s?|unnamed_\d+"
)
_LARGEST_FILE = 4 << 20
_MOST_ROWS = 10_000
_MOST_TITLE_ROWS = 20

Row = tuple[int, list[str]]  # a line's number and its cells


def read_shapes(
    path: Path, dtype: DType = DType.BF16, directions: Sequence[str] = ("forward",)
) -> list[Spec]:
    """`dtype` and `directions` are for the rows that do not state their own."""
    content = read_file(path, _LARGEST_FILE, "a list of shapes")
    try:
        text = _decode(content)
        delimiter, kind, start, headings = _find_headings(text)
        rows = list(islice((row for row in _rows(text, delimiter) if row[0] > start), _MOST_ROWS + 1))
        if len(rows) > _MOST_ROWS:
            raise InputError(f"it may list at most {_MOST_ROWS:,} shapes")
        columns = _columns(kind, (start, headings), rows)
        specs: dict[str, Spec] = {}
        for direction in directions if kind == _CONVOLUTION else directions[:1]:
            for line, cells in rows:
                try:
                    spec = _spec(kind, _by_column(columns, headings, cells), delimiter, dtype, direction)
                except InputError as error:
                    raise InputError(f"line {line}: {error}") from None
                specs[spec.name] = spec
        if not specs:
            raise InputError(f"it lists no {'products' if kind == _PRODUCT else 'convolutions'}")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return list(specs.values())


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _decode(content: bytes) -> str:
    """Only labels can be outside ASCII, so a spreadsheet's own code page does no harm."""
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("it is a workbook or an archive; save the sheet as CSV")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def _rows(text: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
    """All but the empty ones. Unless `strict`, a quote that is left open swallows the rest."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: its quotes do not pair up, or a cell is too long ({error})") from None


def _heading(cell: str) -> str:
    name = "_".join(re.findall(r"[^\W_]+", cell.casefold()))
    return _SPELLINGS.get(name, name)


def _find_headings(text: str) -> tuple[str, tuple[str, ...], int, list[str]]:
    """The delimiter, the kind of shapes, and the row that names the columns. A title may be above it."""
    for delimiter in ",;\t":
        with suppress(InputError):  # the wrong delimiter can make one cell of too much
            for line, cells in islice(_rows(text, delimiter, strict=False), _MOST_TITLE_ROWS + 1):
                names = set(map(_heading, cells))
                if kind := next((kind for kind in _OPTIONAL if names.issuperset(kind)), None):
                    return delimiter, kind, line, cells
                if sum(cell.isdecimal() for cell in cells) >= len(_PRODUCT):
                    break  # shapes are no title
    raise InputError(
        f"a row above the shapes must name the columns {_listed(_PRODUCT)}, or {_listed(_CONVOLUTION)}, "
        "with commas, semicolons or tabs between them"
    )


def _columns(kind: tuple[str, ...], headings: Row, rows: Sequence[Row]) -> dict[str, int]:
    """The position of each column that describes the work."""
    line, cells = headings
    known, names = kind + _OPTIONAL[kind], list(map(_heading, cells))
    filled = {index for _, row in rows for index, cell in enumerate(row) if cell}
    columns: dict[str, int] = {}
    for index, (cell, name) in enumerate(zip(cells, names, strict=True)):
        # A convolution's m, n and k follow from its other sizes.
        derived = kind == _CONVOLUTION and name in _PRODUCT and set(_PRODUCT) <= set(names)
        if not name or derived:
            continue
        if name in columns:
            raise InputError(f"line {line}: columns {columns[name] + 1} and {index + 1} are both '{name}'")
        if name in known:
            columns[name] = index
        elif index in filled and not _REMARKS.fullmatch(name):
            raise InputError(
                f"line {line}: the column '{cell[:40]}' may change the work, and only {_listed(known)} "
                "can be stated here; write a spec for other work, or end the heading in 'note' to ignore it"
            )
    return columns


def _by_column(columns: Mapping[str, int], headings: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    if any(cells[len(headings) :]):  # such as 4,096
        raise InputError(f"there are {len(cells)} cells under {len(headings)} headings")
    # Before the first size, such a column is a data frame's index.
    for index, (heading, cell) in enumerate(zip_longest(headings, cells, fillvalue="")):
        if cell and not heading and index > min(columns.values()):
            raise InputError(f"column {index + 1} holds '{cell[:40]}' under no heading")
    return {name: cells[index] for name, index in columns.items() if index < len(cells) and cells[index]}


def _whole(name: str, cell: str, delimiter: str) -> int:
    """A spreadsheet that puts commas between cells groups digits with them, and writes a decimal point."""
    marks = ", \xa0\u202f'’" if delimiter == "," else ",. \xa0\u202f'’"
    if re.fullmatch(r"[1-9][0-9]{0,2}\.000" if delimiter == "," else r"[1-9][0-9]{0,2}[.,]000", cell):
        raise InputError(
            f"{name} is '{cell}', which could mean {cell[:-4]} or {cell[:-4]}000; write one of them"
        )
    if re.fullmatch(r"0[0-9]{2}", cell):
        raise InputError(f"{name} is '{cell}', which looks like the end of a number that a comma has split")
    if re.fullmatch(rf"[1-9][0-9]{{0,2}}([{marks}])[0-9]{{3}}(\1[0-9]{{3}}){{0,2}}", cell):
        return int(re.sub("[^0-9]", "", cell))
    plain = cell if delimiter == "," else cell.replace(",", ".")
    if re.fullmatch(r"[0-9]{1,10}(\.[0-9]{0,30})?([eE]\+?0{0,2}[0-9])?", plain):
        number = Decimal(plain)
        if number.as_tuple().exponent in range(1, 10):
            raise InputError(f"{name} is '{cell}', which may have been rounded; write all of its digits")
        if number == int(number):
            return int(number)
    raise InputError(f"{name} must be a whole number, not '{cell[:40]}'")


def _spec(
    kind: tuple[str, ...], row: Mapping[str, str], delimiter: str, dtype: DType, direction: str
) -> Spec:
    """Its name holds all that the row adds to the defaults, since reports tell cases apart by name."""
    counted = [*kind, *(name for name in ("batch", "groups", "dilation", "padding") if name in row)]
    sizes = {name: _whole(name, row.get(name, ""), delimiter) for name in counted}
    if any(size == 0 and name != "padding" for name, size in sizes.items()):
        raise InputError("a size of 0 leaves nothing to time")
    operands = parse_dtype(row["dtype"]) if "dtype" in row else dtype
    suffix = "" if operands == dtype else f"-{operands}"
    if kind == _PRODUCT:
        output, batch = parse_dtype(row.get("out_dtype", str(operands))), sizes.get("batch", 1)
        suffix += "" if output == operands else f"-to-{output}"
        suffix += "" if batch == 1 else f"-batch{batch}"
        return product_spec(sizes["m"], sizes["n"], sizes["k"], operands, output, batch=batch, suffix=suffix)
    direction = row.get("direction", direction).lower()
    if direction not in DIRECTIONS:
        raise InputError(f"unknown direction '{direction[:40]}'{suggest(direction, DIRECTIONS)}")
    usual = {"groups": 1, "dilation": 1, "padding": half_window(sizes["taps"], sizes.get("dilation", 1))}
    options = {name: sizes.get(name, value) for name, value in usual.items()}
    suffix += "".join(f"-{name}{value}" for name, value in options.items() if value != usual[name])
    return convolution_spec([sizes[name] for name in kind], direction, operands, suffix=suffix, **options)
