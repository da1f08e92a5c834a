"""`kimectl.compile` and `kimectl.spec_text`."""

import warnings
from collections.abc import Callable, Mapping, Sequence

from kimectl.base.errors import InputError
from kimectl.base.files import StrPath
from kimectl.base.parameters import ARCH, BY_NAME, FLAG, FUNCTION, PATH, TEXT, expect
from kimectl.build.builder import Builder, LockOption
from kimectl.build.sources import Compilable, read_source
from kimectl.plan.model import Plan
from kimectl.planner.kernels import Progress


def compile(
    spec: Compilable,
    *,
    weights: StrPath | None = None,
    arch: str | Sequence[str] | None = None,
    dims: Mapping[str, object] | None = None,
    dtype: object = None,
    quantize: str | None = None,
    batch_invariant: bool = False,
    tune: bool = False,
    lock: LockOption = None,
    cluster: str | None = None,
    gpu: str | Sequence[str] | None = None,
    progress: Progress | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> Plan:
    """Builds the plan of a model, or of a spec, which with no `weights` is stripped.

    `spec` is a YAML file, or a dict with the same keys. A dict has no lock beside it, and the sources of its
    kernels are relative to the current folder. It may also be the folder of a Hugging Face model, for which
    `dtype` replaces the checkpoint's, and `quantize` and `batch_invariant` are as in a spec. A traced
    model, which is what `torch.export.export` gives or an ONNX file, takes `dtype` and `batch_invariant` too.

    `dims` overrides the spec's dims, and `tune` measures candidates on the GPU. Tuned choices are read from
    the .lock file beside the spec, unless `lock` is False or names a file. Tuning writes only a file that
    `lock` names. `cluster` is the address of a Dask scheduler that takes the compile and tuning jobs, and
    `gpu` names its GPU models to tune on. `progress` is called with a stage's name, the count done and the
    total.
    """
    expect(PATH.or_none(), weights=weights, lock=None if lock is False else lock)
    expect(ARCH.or_several().or_none(), arch=arch)
    expect(BY_NAME.or_none(), dims=dims)
    expect(FLAG, tune=tune, batch_invariant=batch_invariant)
    expect(TEXT.or_none(), cluster=cluster, quantize=quantize)
    expect(TEXT.or_several().or_none(), gpu=gpu)
    expect(FUNCTION.or_none(), progress=progress)
    expect(FUNCTION, warn=warn)
    source = read_source(spec, warn, dims, lock, dtype, batch_invariant, quantize)
    source = source.with_weights(weights, warn)
    values = source.values()
    with Builder(warn, progress, arch, tune, cluster=cluster, gpu=gpu) as builder:
        return source.build(builder, values)


def spec_text(
    model: Compilable,
    *,
    dims: Mapping[str, object] | None = None,
    dtype: object = None,
    batch_invariant: bool = False,
    warn: Callable[[str], None] = warnings.warn,
) -> str:
    """The spec, as YAML, that `compile` builds for an exported program or an ONNX file with these options."""
    expect(BY_NAME.or_none(), dims=dims)
    expect(FLAG, batch_invariant=batch_invariant)
    expect(FUNCTION, warn=warn)
    if not (imported := read_source(model, warn, dims, False, dtype, batch_invariant).imported):
        raise InputError(
            "spec_text takes an exported program or an ONNX file; for a folder, use kimectl init"
        )
    return imported.text
