"""Names for tensors that an ONNX exporter may have computed from a parameter.

The doubt is part of the name, as in `fc.inferred_weight`, so specs and plans carry it with their `from:`.
"""

import re
from collections.abc import Container, Iterable

from kimectl.checkpoints.names import listing

_INFERRED, _FOLDED = (re.compile(rf"(?<![^.]){word}_(?=[^.]+$)") for word in ("inferred", "folded"))
_EXPORT = "export the new model to ONNX and refit from that file"


def as_inferred(name: str) -> str:
    layer, dot, leaf = as_parameter(name).rpartition(".")
    return f"{layer}{dot}inferred_{leaf}"


def as_parameter(name: str) -> str:
    return _INFERRED.sub("", name)


def inference_fault(absent: Iterable[str], held: Container[str]) -> str:
    """Why a checkpoint with the names `held` cannot give the `absent` ones, if it seems to have them."""
    absent = list(dict.fromkeys(absent))
    if names := [name for name in absent if _FOLDED.search(name) and _FOLDED.sub("", name) in held]:
        return (
            f"cannot give {listing(names)}: an ONNX exporter computed '{names[0]}' from "
            f"'{_FOLDED.sub('', names[0])}', as in folding a batch norm or a scaling into it; {_EXPORT}"
        )
    if names := [name for name in absent if _INFERRED.search(name) and as_parameter(name) in held]:
        first, parameter = names[0], as_parameter(names[0])
        return (
            f"cannot give {listing(names)}: kimectl only inferred that the ONNX model's '{first}' is the "
            f"parameter '{parameter}', and an exporter may fold a layer's work, such as a scaling, into it "
            f"with no trace; {_EXPORT}. If you know that the layers use their parameters unchanged, write "
            "the spec with `kimectl init --model`, drop `inferred_` from its `from:` names, and compile that"
        )
    if names := [name for name in absent if as_inferred(name) in held]:
        return (
            f"cannot give {listing(names)}: kimectl only inferred that its '{as_inferred(names[0])}' is that "
            "parameter, and an ONNX exporter may fold a layer's work, such as a scaling, into it with no "
            "trace; give the PyTorch checkpoint or compile the ONNX file. To take the tensor as it is, write "
            f"`from: {as_inferred(names[0])}` in the spec"
        )
    return ""
