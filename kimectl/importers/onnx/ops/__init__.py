"""The translations of ONNX's ops. Importing a module enters its own into the table."""

from kimectl.importers.onnx.call import TRANSLATIONS
from kimectl.importers.onnx.ops import (
    attention,
    elementwise,
    lookups,
    microsoft,
    products,
    quantized,
    resize,
    rows,
    sequences,
    shapes,
    windows,
)

__all__ = [
    "TRANSLATIONS",
    "attention",
    "elementwise",
    "lookups",
    "microsoft",
    "products",
    "quantized",
    "resize",
    "rows",
    "sequences",
    "shapes",
    "windows",
]
