"""Writes api.md from the docstrings: python docs/build_api.py"""

import inspect
from pathlib import Path

import fastnn

PAGE = Path(__file__).with_name("api.md")


def call(name, function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return f"`{name}{inspect.Signature(parameters)}`"


def prose(thing):
    text, _, example = inspect.cleandoc(thing.__doc__).partition("\n\n>>> ")
    return text + f"\n\n```pycon\n>>> {example}\n```" * bool(example)


def section(name):
    thing = getattr(fastnn, name)
    is_plain = inspect.isclass(thing) and issubclass(thing, dict | Exception)
    yield from (f"## {name}", *([] if is_plain else [call(name, thing)]), prose(thing))
    for member, method in inspect.getmembers(thing, inspect.isroutine) if inspect.isclass(thing) else []:
        is_ours = (getattr(method, "__module__", None) or "").startswith("fastnn")
        if is_ours and method.__doc__ and not member.startswith("_") and not issubclass(thing, fastnn.layers.Layer):
            yield from (f"### {name}.{member}", call(member, method), prose(method))


def page():
    parts = ["# API reference", "Built from the docstrings by `python docs/build_api.py`."]
    return (
        "\n\n".join([*parts, *(part for name in sorted(fastnn.__all__, key=str.lower) for part in section(name))])
        + "\n"
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
