"""Settings: frozen pydantic sections, `KEY=VALUE` overrides, and errors that name the setting."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from fedlens.errors import FedlensError, suggestion


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


S = TypeVar("S", bound=Section)
T = TypeVar("T")


def _listed(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


Several = Annotated[tuple[T, ...], BeforeValidator(_listed)]
"""A list that may also be typed as `a,b,c`."""


def leaves(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Return the dotted name and the pydantic field of every setting."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from leaves(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested settings under their dotted names."""
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result


def assignment(section: type[Section], text: str) -> dict[str, Any]:
    """Turn `a.b=value` into nested dictionaries. Below a per-column setting, dots belong to the column's name."""
    key, equals, raw = (part.strip() for part in text.partition("="))
    if not equals:
        raise FedlensError(f"A setting is written KEY=VALUE, such as training.rounds=5, but got '{text}'.")
    value: Any = raw
    if raw == "null" or raw.startswith(("[", "{")):
        try:
            value = json.loads(raw)
        except ValueError as error:
            raise FedlensError(f"The value of setting '{key}' is not valid JSON: {error}.") from None
    path = key.split(".")
    for name, field in leaves(section):
        if get_origin(field.annotation) is dict and key.startswith(name + "."):
            path = [*name.split("."), key.removeprefix(name + ".")]
    for part in reversed(path):
        value = {part: value}
    return dict(value)


def validated(section: type[S], values: object) -> S:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if key.rpartition(".")[2].startswith(("constrained-", "literal[")):  # pydantic's name for one side of a union
        key = key.rpartition(".")[0]
    if problem["type"] != "extra_forbidden":
        reason = problem["msg"].removeprefix("Value error, ")
        raise FedlensError(f"Setting '{key}' is not valid: {reason}." if key else f"Invalid settings: {reason}.")
    rest = problem["input"]
    while isinstance(rest, dict) and rest:
        key, rest = f"{key}.{next(iter(rest))}", next(iter(rest.values()))
    names = [name for name, _ in leaves(section)]
    same_ending = [name for name in names if name.endswith("." + key.rpartition(".")[2])]
    hint = suggestion(key, names) or (f" Did you mean '{same_ending[0]}'?" if same_ending else "")
    raise FedlensError(f"There is no setting '{key}'.{hint}")
