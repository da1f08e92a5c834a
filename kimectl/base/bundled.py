"""Where the bundled CUDA sources and specs are: inside the installed package, or beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE.parent if (_PACKAGE.parent / "kernels/sm90/gemm.cuh").exists() else _PACKAGE / "data"

KERNELS = _ROOT / "kernels"
PLANS = _ROOT / "plans"
