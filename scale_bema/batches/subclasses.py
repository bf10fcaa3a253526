"""The classes of a share and a micro-batch whose global batch has fields of its own."""

from dataclasses import fields
from functools import cache
from typing import Any

from scale_bema.errors import InputError


def class_at_level(cls: type, level: type) -> Any:
    """A subclass of `level`, such as `MicroBatch`, that has all the fields of `cls`.

    Where there is none, it is derived from both, so that a subclass is declared once and its
    methods and checks hold at every level.
    """
    return _derive(vars(cls).get("_declared", cls), level)


@cache
def _derive(declared: Any, level: type) -> type:
    further = _field_names(declared) - _field_names(level)
    if not further:
        return level
    if issubclass(declared, level):
        return declared
    if _field_names(level) - _field_names(declared):
        raise InputError(f"A {level.__name__} cannot hold {declared.__name__}.{min(further)}.")
    if taken := [name for name in sorted(further) if hasattr(level, name)]:
        raise InputError(
            f"{declared.__name__}.{taken[0]}: a {level.__name__} uses this name. Choose another."
        )

    def __reduce__(self: object) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and the receiver may not have derived this one yet.
        values = {field.name: getattr(self, field.name) for field in fields(declared) if field.init}
        return _rebuild, (declared, level, values)

    members = {"_declared": declared, "__reduce__": __reduce__, "__module__": declared.__module__}
    name = declared.__name__.removesuffix("Batch").removesuffix("Global") + level.__name__
    return type(name, (declared, level), members)


def _rebuild(declared: type, level: type, values: dict[str, Any]) -> object:
    return _derive(declared, level)(**values)


def _field_names(cls: type) -> set[str]:
    return {field.name for field in fields(cls)}
