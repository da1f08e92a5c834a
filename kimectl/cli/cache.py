"""`kimectl cache`."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from kimectl.base.text import format_bytes


class CacheAction(StrEnum):
    show = "show"
    clear = "clear"


def command(
    action: Annotated[CacheAction, typer.Argument(help="What to do.")] = CacheAction.show,
    clear: Annotated[bool, typer.Option("--clear", help="The same as `cache clear`.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show or clear the compile cache. KIMECTL_CACHE moves it, and KIMECTL_CACHE_SIZE limits it."""
    from kimectl.nvrtc.cache import open_cache

    cache = open_cache()
    if clear or action is CacheAction.clear:
        cache.clear()
    sizes = [status.st_size for status in cache.entries().values()]
    if as_json:
        state = {"folder": str(cache.folder), "entries": len(sizes), "bytes": sum(sizes)}
        print(json.dumps(state | {"limit_bytes": cache.limit_bytes}, indent=2))
    else:
        print(f"folder   {cache.folder}\nentries  {len(sizes)}")
        print(f"size     {format_bytes(sum(sizes))} of {format_bytes(cache.limit_bytes)}")
