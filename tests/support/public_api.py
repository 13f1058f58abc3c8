"""The pins in public_api.txt. As a script, this prints today's names in that form."""

import functools
import importlib
import inspect
import math
import pkgutil
from pathlib import Path

import deepml
from deepml.reports.comparing.tables import Table

# Nobody imports or makes these, but programs call their methods.
RESULTS = {"Table": Table}


@functools.cache
def exported():
    names = [found.name for found in pkgutil.walk_packages(deepml.__path__, "deepml.")]
    names = [name for name in names if "._" not in name]
    return [
        (f"{module.__name__}.{name}", getattr(module, name))
        for module in map(importlib.import_module, ["deepml", *names])
        for name in getattr(module, "__all__", ())
    ]


def pinned():
    """(path, signature or ""). An indented line is a member of the name above it."""
    pins, owner = [], ""
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        name, bracket, rest = line.strip().partition("(")
        owner = owner if line.startswith(" ") else name
        pins.append((owner + name if line.startswith(" ") else name, bracket + rest))
    return pins


def find(path):
    names, (owner, _, member) = dict(exported()) | RESULTS, path.rpartition(".")
    if path in names:
        return _constructor(names[path])
    return getattr(names.get(owner), member)


def _constructor(thing):
    return thing.__init__ if isinstance(thing, type) and not issubclass(thing, tuple) else thing


def breaks(signature, function):
    """The arguments that are gone, have moved, have another default, or are newly required."""
    if not signature:
        return []
    before = inspect.signature(eval(f"lambda {signature[1:-1]}: 0", {"nan": math.nan})).parameters
    now = inspect.signature(function).parameters
    broken = [name for name, new in now.items() if name not in before and _is_required(new)]
    for place, (name, old) in enumerate(before.items()):
        new = now.get(name)
        if new is None or not (_is_required(old) or repr(old.default) == repr(new.default)):
            broken.append(name)
        elif old.kind == old.POSITIONAL_OR_KEYWORD:
            broken += [name] if (new.kind, list(now).index(name)) != (old.kind, place) else []
        elif new.kind not in (old.kind, old.POSITIONAL_OR_KEYWORD):
            broken.append(name)
    return broken


def _is_required(parameter):
    gathers = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not gathers


def _bare(function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return signature.replace(parameters=parameters, return_annotation=signature.empty)


def _lines():
    seen = set()
    for path, thing in [*exported(), *RESULTS.items()]:
        if thing in seen:
            yield path
            continue
        seen.add(thing)
        yield path if path in RESULTS else f"{path}{_bare(_constructor(thing))}"
        for name, member in inspect.getmembers(thing) if isinstance(thing, type) else ():
            function = getattr(member, "fget", getattr(member, "__func__", member))
            own = inspect.isfunction(function) and function.__module__.startswith("deepml")
            if own and not name.startswith("_") and function not in seen:
                seen.add(function)
                yield f"    .{name}{'' if isinstance(member, property) else _bare(member)}"


if __name__ == "__main__":
    print(*_lines(), sep="\n")
