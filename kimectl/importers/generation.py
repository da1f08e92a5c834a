"""What a decoder's folder says of generating: where to stop, and how to write a conversation."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kimectl.base.errors import InputError
from kimectl.base.files import read_file
from kimectl.importers.card import Generating
from kimectl.importers.fields import Fields

_LARGEST_TEMPLATE = 1 << 20
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def read_generating(
    folder: Path, config: Fields, sizes: Generating, special: Mapping[str, str]
) -> Generating:
    settings = Fields.of(folder / "generation_config.json", optional=True)
    stop_ids = _stop_ids(settings) or _stop_ids(config)
    chat, tools = _chat_templates(folder)
    return replace(sizes, stop_ids=stop_ids, chat_template=chat, tool_template=tools, special_tokens=special)


def _stop_ids(config: Fields) -> tuple[int, ...]:
    stated = config.get("eos_token_id", [])
    ids = stated if isinstance(stated, list) else [stated]
    if not all(type(each) is int for each in ids):
        raise config.error("eos_token_id", "but must be an id or a list of ids")
    # No step gives an id outside the vocabulary.
    return tuple(dict.fromkeys(each for each in ids if 0 <= each < 2**31))


def _chat_templates(folder: Path) -> list[str]:
    """The default one, and the one for chats with tools. Either may be empty."""
    paths = [folder / name for name in _TEMPLATE_FILES.values()]
    if any(map(os.path.lexists, paths)):
        return [_template_file(path) if os.path.lexists(path) else "" for path in paths]
    settings = Fields.of(folder / "tokenizer_config.json", optional=True)
    if not isinstance(listed := settings.get("chat_template"), list):
        return [settings.text("chat_template", ""), ""]
    entries = (Fields(f"{settings.place}: `chat_template`", each) for each in listed)
    named = {each.text("name", ""): each.text("template", "") for each in entries}
    return [named.get(name, "") for name in _TEMPLATE_FILES]


def _template_file(path: Path) -> str:
    try:
        return read_file(path, _LARGEST_TEMPLATE, "a chat template").decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
