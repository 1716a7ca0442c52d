"""Prints what the installed package `laneway` offers, one fact a line. A later release may only add lines."""

import inspect
from collections.abc import Iterator
from typing import Any

import laneway

# The special methods that a program relies on through syntax or a builtin.
PROTOCOLS = "aiter anext await bytes class_getitem enter eq exit getitem hash iter len next setitem"


def describe_function(name: str, function: Any) -> Iterator[str]:
    parameters = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    yield f"{name} requires ({', '.join(it.name for it in parameters if it.default is it.empty)})"
    for position, parameter in enumerate(parameters):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{name} takes {parameter.name} by keyword"
        if parameter.default is not parameter.empty:
            yield f"{name} defaults {parameter.name} to {parameter.default!r}"


def describe_class(name: str, kind: type) -> Iterator[str]:
    for base in kind.__mro__[1:-1]:
        if base.__module__ == "builtins" or base.__name__ in laneway.__all__:
            yield f"{name} is a {base.__name__}"
    inherited = Exception if issubclass(kind, Exception) else object
    for special in (f"__{word}__" for word in PROTOCOLS.split()):
        if getattr(kind, special, None) not in (None, getattr(inherited, special, None)):
            yield f"{name} has {special}"
    for attribute in dir(kind):
        if attribute.startswith("_") or hasattr(OSError if inherited is Exception else object, attribute):
            continue
        if callable(member := getattr(kind, attribute)):
            yield from describe_function(f"{name}.{attribute}", member)
        else:
            yield f"{name} has {attribute}"


def describe_package() -> Iterator[str]:
    for name in laneway.__all__:
        yield f"{name} is exported"
        item = getattr(laneway, name)
        if inspect.isclass(item):
            yield from describe_class(name, item)
        elif callable(item):
            yield from describe_function(name, item)


if __name__ == "__main__":
    print("\n".join(sorted(describe_package())))
