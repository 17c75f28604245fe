"""The `env` field. No message here quotes a value, nor a name that may be one."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import PlainValidator

from moorage.config.explain import raise_faults
from moorage.config.source import Fault
from moorage.config.values import describe, parse_text


def parse_assignment(item: object) -> tuple[str, str | None]:
    """Reads `NAME=value`, or a bare `NAME`, whose value is None."""
    if isinstance(item, Mapping):
        raise ValueError("write `NAME=value` in a list, in quotes if the value holds `: `")
    name, equals, value = parse_text(item).partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(
            "must be `NAME=value` or `NAME`, with no space before the `=`; "
            "a name has letters, digits and `_`, and does not start with a digit"
        )
    if "\n" in value.removesuffix("\n"):
        raise ValueError("a value of several lines needs the mapping form, `NAME: |`")
    return name, value.removesuffix("\n") if equals else None


def _parse_env(value: object) -> dict[str, str | None]:
    variables: dict[str, str | None] = {}
    faults = []
    if isinstance(value, Mapping):
        for key, item in value.items():
            name = parse_text(key)
            try:
                if item is None:
                    raise ValueError(
                        'has no value; write `""` for an empty one, '
                        "or make `env` a list and give the name alone to take it from your shell"
                    )
                variables[name] = parse_text(item)
            except ValueError as error:
                faults.append(Fault((name,), str(error)))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            try:
                name, text = parse_assignment(item)
                if name in variables:
                    raise ValueError(f"sets `{name}` a second time; remove one")
                variables[name] = text
            except ValueError as error:
                faults.append(Fault((index,), str(error)))
    else:
        raise ValueError(
            f"must be a list of `- NAME=value` or a mapping of `NAME: value`, not {describe(value)}"
        )
    raise_faults(faults)
    return variables


# None stands for a value that comes from the environment of whoever applies.
Env = Annotated[dict[str, str | None], PlainValidator(_parse_env)]
