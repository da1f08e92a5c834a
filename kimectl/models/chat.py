"""A folder's chat template, with the names and settings that transformers gives it."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kimectl.base.errors import InputError


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class ChatTemplate:
    def __init__(self, name: str, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        try:
            self._template = sandbox.from_string(source)
        except TemplateSyntaxError as error:
            raise InputError(f"line {error.lineno} of the chat template of {name}: {error.message}") from None
        except (RecursionError, SyntaxError):
            raise InputError(f"the chat template of {name} is nested too deeply") from None
        self._name = name
        self._defaults = {**special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}

    def render(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
        if variables.get("continue_final_message"):  # transformers does that itself, and no template does
            raise InputError("continue_final_message is not implemented; give the chat's ids or text")
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise InputError(
                    f"message {index} is {reprlib.repr(message)}, but must be a dict with a role"
                )
            if message.get("content") is None and not message.get("tool_calls"):
                raise InputError(f"message {index} has no content")
        present = [{key: value for key, value in each.items() if value is not None} for each in messages]
        try:
            # The sandbox would let a template call the methods of the caller's own objects.
            plain = json.loads(json.dumps({**variables, "messages": present}))
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"messages and variables must hold only JSON's types: {error}") from None
        try:
            return self._template.render(self._defaults | plain)
        except Exception as error:  # a template can fail in any of Python's ways
            raise InputError(f"the chat template of {self._name} refused the messages: {error}") from None
