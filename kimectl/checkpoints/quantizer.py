"""How a model's spec declares each matrix: as its checkpoint has quantised it, or as `--quantize` asks."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.tensors import FORMS, GROUP_MULTIPLE, INDEX, LOSSLESS, SCHEMES, Quantization, default_group
from kimectl.checkpoints.codes import EXPANDED
from kimectl.checkpoints.compressed import SCALES, code_keys, plain_name, read_codes
from kimectl.checkpoints.names import without_tools
from kimectl.checkpoints.opening import Checkpoint


class Quantizer:
    def __init__(self, checkpoint: Checkpoint, scheme: str | None, warn: Callable[[str], None]) -> None:
        if scheme is not None and scheme.lower() not in FORMS:
            raise InputError(f"--quantize is one of {', '.join(FORMS)}, not {scheme!r}")
        self._checkpoint, self._scheme, self._warn = checkpoint, scheme and scheme.lower(), warn
        self._is_quantized = bool(checkpoint.config.packing or checkpoint.config.method)  # or is refused
        self._warned: set[str] = set()
        self.is_lossless = self._scheme == LOSSLESS.scheme
        if self.is_lossless and self._is_quantized:
            raise InputError(
                checkpoint.blame("it is quantised already, so --quantize lossless saves nothing")
            )

    def dtype(self, stored: DType | str) -> DType | str:
        """The model's, where none is asked for. Quantised weights stand for 16-bit ones.

        `stored` is the embedding's, which may itself come as codes.
        """
        if stored in (DType.F16, DType.BF16) or not (self._scheme or self._is_quantized):
            return stored
        tensors = self._checkpoint.tensors
        scales = (tensors[key].dtype for key in tensors if key.endswith((".scales", ".weight_scale")))
        return DType.F16 if next(scales, None) is DType.F16 else DType.BF16

    def keys(self, source: str, transpose: bool = False, head: bool = False, columns: int = 0) -> str:
        """The rest of the declaration of the weight whose `from:` is `source`.

        `columns` is the length of its rows, for a checkpoint that lacks it.
        """
        names = (source.replace(INDEX, str(index)) for index in itertools.count())
        found = itertools.takewhile(self._keys.__contains__, names if INDEX in source else [source])
        keys = [self._keys[name] for name in found]
        tensors, scheme = self._checkpoint.tensors, self._scheme
        # The logits suffer most from a coarse head.
        fresh = "int8" if head and scheme in SCHEMES and SCHEMES[scheme][0] == 4 else scheme
        if not (coded := [key for key in keys if code_keys(key, tensors)]):
            if keys and keys[0] + SCALES[0] in tensors:
                fault = (
                    f"{keys[0]!r} has scales but is not in codes; save the model with save_compressed=True"
                )
                raise InputError(self._checkpoint.blame(fault))
            shape = tensors[keys[0]].shape if keys and scheme else ()
            return self._fresh(source, fresh, shape[0 if transpose else -1] if shape else columns)

        forms, lengths = zip(*map(self._form, coded), strict=True)
        kinds = {form.scheme.removeprefix("u") for form in forms if form}
        group = math.gcd(*lengths, *(form.group for form in forms if form))
        if not all(forms):
            cause = "is quantised with activation reordering (desc_act, g_idx)"
        elif len(kinds) > 1 or len(coded) < len(keys):
            cause = "is not quantised alike for all experts"
        elif group % GROUP_MULTIPLE:
            cause = f"has groups that are no multiple of {GROUP_MULTIPLE}"
        elif scheme and fresh and kinds.isdisjoint(each.removeprefix("u") for each in (scheme, fresh)):
            cause = f"comes as {kinds.pop()}"
        else:
            return f", quantize: {max(form.scheme for form in forms)}, group: {group}"
        result = f"quantised again as {fresh}" if fresh else "held in full; --quantize int8 halves them"
        self._warn_once(source, f"{cause}, so such matrices are expanded and {result}")
        return f"{self._fresh(source, fresh, lengths[0])}, ignore: [{EXPANDED}]"

    @cached_property
    def _keys(self) -> dict[str, str]:
        """Those that the tensors would have if they were not quantised, by their names."""
        return {without_tools(key): key for key in map(plain_name, self._checkpoint.tensors)}

    def _form(self, key: str) -> tuple[Quantization | None, int]:
        """What would hold its codes, unless they are reordered; and its rows' length."""
        config = self._checkpoint.config
        try:
            codes = read_codes(key, self._checkpoint.tensors, config, bits=config.bits)
            width = codes.tiling(config).width
        except InputError as error:
            raise InputError(self._checkpoint.blame(f"{key!r} {error}")) from None
        return None if codes.is_reordered(width) else Quantization(codes.scheme(), width), codes.shape[-1]

    def _fresh(self, source: str, scheme: str | None, columns: int) -> str:
        if not (scheme and columns):
            return ""
        if self.is_lossless:
            return f", quantize: {scheme}"
        if columns % GROUP_MULTIPLE:
            cause = f"has rows of {columns}, no multiple of {GROUP_MULTIPLE}"
            self._warn_once(source, f"{cause}, so such matrices are not quantised")
            return ""
        return f", quantize: {scheme}, group: {default_group(scheme, columns)}"

    def _warn_once(self, source: str, fact: str) -> None:
        if fact not in self._warned:
            self._warned.add(fact)
            self._warn(self._checkpoint.blame(f"{source!r} {fact}"))
