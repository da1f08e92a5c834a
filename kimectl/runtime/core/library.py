"""A plan's calls into cuBLASLt."""

from collections.abc import Mapping
from typing import Any

from kimectl.base.errors import RefusedError
from kimectl.base.sizes import evaluate, format_dims, resolve
from kimectl.plan.launch import WORKSPACE, WORKSPACE_BYTES, Launch
from kimectl.runtime.core.cublaslt import Matmul, version
from kimectl.runtime.request import ADDRESS_ALIGNMENT


class LibraryLauncher:
    """A call at fixed sizes. Algorithms belong to one version of the library, so a plan holds only a rank."""

    def __init__(self, launch: Launch, sizes: Mapping[str, int]) -> None:
        assert launch.library
        self._buffers, self._matmul = launch.buffers, None
        if not evaluate(launch.grid[0], sizes):
            return
        product = launch.library.product
        self._matmul = Matmul(product, WORKSPACE_BYTES, alignment=ADDRESS_ALIGNMENT, sizes=sizes)
        if not self._matmul.algorithms:
            shape = dict(zip("mn", resolve((product.y.rows, product.y.columns), sizes), strict=True))
            raise RefusedError(
                f"cuBLASLt {version()} has no algorithm for a {product.a.dtype} product at "
                f"{format_dims(shape)}; compile the plan without `cublaslt: true`"
            )
        self._rank = min(launch.library.rank, len(self._matmul.algorithms) - 1)

    def __call__(self, addresses: Mapping[str, int], stream: Any) -> None:
        if self._matmul:
            a, b, y, *bias = (addresses[name] for name in self._buffers)
            self._matmul(self._rank, a, b, y, addresses[WORKSPACE], stream, *bias)
