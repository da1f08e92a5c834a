"""`kimectl.load_model`."""

import os
import sys

from kimectl.base.errors import InputError, MachineError
from kimectl.base.files import StrPath
from kimectl.base.parameters import Kind, expect
from kimectl.importers.card import read_card
from kimectl.models.language import LanguageModel
from kimectl.models.model import Model
from kimectl.models.sampling import COUNT
from kimectl.models.steps import INPUTS, Limits
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan
from kimectl.runtime.loading import load
from kimectl.runtime.ring import spare_bytes

_TEXT_INPUTS = {"input_ids", "position_ids", "token_type_ids", "ends"}
_TOKENS = Kind("a whole number above 0", lambda value: COUNT.fits(value) and value > 0)
# A default cache holds this many tokens, or on a GPU one whole context if that is more.
_GPU_TOKENS, _CPU_TOKENS = 1 << 16, 1 << 13


def load_model(plan: StrPath | Plan, device: object = "cuda", *, cache_tokens: int | None = None) -> Model:
    """Loads a plan that was compiled from a model's folder. `device` is as for `load`.

    `cache_tokens` is the room in a language model's cache, for all its sequences together.
    """
    expect(_TOKENS.or_none(), cache_tokens=cache_tokens)
    if isinstance(plan, str | os.PathLike) and os.path.isdir(plan):
        raise InputError(f"{plan} is a folder; `kimectl compile {plan}` makes the plan that load_model takes")
    opened = plan if isinstance(plan, Plan) else read_plan(plan)
    if not (card := read_card(opened.assets)):
        raise InputError(
            f"{opened.name} was not compiled from a model's folder, or with one as its --weights; "
            "kimectl.load takes any plan"
        )
    names = {tensor.name for tensor in opened.inputs}
    if not (names == INPUTS if card.generating else _is_encoder(names)):
        raise InputError(
            f"load_model cannot supply the inputs of {opened.name}, which are {', '.join(sorted(names))}; "
            "kimectl.load takes any plan"
        )
    if card.generating:
        windows = _windows(opened) if card.packing.hole_span else []
        return _language_model(opened, card.generating.longest, windows, str(device), cache_tokens)
    if cache_tokens:
        raise InputError(f"{opened.name} is no language model, so it has no cache for cache_tokens to size")
    return Model(load(opened, device))


def _is_encoder(inputs: set[str]) -> bool:
    return inputs == {"pixel_values"} or {"input_ids", "ends"} <= inputs <= _TEXT_INPUTS


def _language_model(
    plan: Plan, longest: int, windows: list[int], device: str, tokens: int | None
) -> LanguageModel:
    bucketed = plan.programs[0].buckets[-1].dims.keys()
    if fixed := {"tokens", "sequences"} - bucketed:
        raise InputError(
            f"load_model needs buckets of {min(fixed)}, but {plan.name} was compiled for one fixed size; "
            f"for one bucket of a spec, end it with a comma, as in --set {min(fixed)}=8,"
        )
    if not (
        {"next_ids", "logits"} <= {tensor.name for tensor in plan.outputs}
        and len(bucketed) == 2
        and plan.state_dims.keys() == {"pages"}
        and plan.spec.get("device_sizes")
    ):
        raise InputError(
            f"load_model needs {plan.name} to keep device_sizes, the outputs next_ids and logits, the "
            "bucketed dims tokens and sequences, and a cache of pages; kimectl.load takes any plan"
        )
    limits = Limits.of(plan, longest, windows)
    pages = limits.pages(int(tokens)) if tokens else default_pages(limits, _spare(plan, device))
    return LanguageModel(load(plan, device, state={"pages": pages}), limits)


def _windows(plan: Plan) -> list[int]:
    """They come from the spec, since `--set` or an edit may have changed the folder's."""
    from kimectl.ir import ops
    from kimectl.spec.check import check_spec

    lines = check_spec(plan.spec, plan.name).graph.definitions
    nodes = (node for line in lines for value in line.values for node in value.walk())
    lefts = [node.options.left for node in nodes if node.op is ops.CACHED_ATTENTION]
    return [sys.maxsize if left is None else left + 1 for left in lefts]


def _spare(plan: Plan, device: str) -> int | None:
    try:
        return None if device == "cpu" else spare_bytes(plan, device)
    except MachineError:  # loading says what is lacking
        return 0


def default_pages(limits: Limits, spare: int | None) -> int:
    """`spare` is the GPU's free memory, of which the cache takes at most half."""
    usable = limits.held * limits.rows
    if spare is None:
        return min(usable, limits.pages(_CPU_TOKENS))
    return max(1, min(usable, max(limits.held, limits.pages(_GPU_TOKENS)), spare // 2 // limits.page_bytes))
