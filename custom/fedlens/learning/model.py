"""A model as a value: tagged with its family, so that it can be sent to a site, journalled and stored."""

from typing import Any, Self

from pydantic import ConfigDict, Field, ModelWrapValidatorHandler, model_validator

from fedlens.arrays import Arrays
from fedlens.config import Section

FAMILIES: "dict[str, type[Model]]" = {}
"""By tag. Defining a family in the installed package adds it; no request and no result can."""


class Model(Section):
    """A family is a subclass that gives `family` a default. All its arrays are in `weights`, and the rest is JSON."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    family: str
    weights: Arrays = Field({})

    @classmethod
    def __pydantic_init_subclass__(cls, **_options: Any) -> None:
        if isinstance(tag := cls.model_fields["family"].default, str):
            FAMILIES.setdefault(tag, cls)

    @model_validator(mode="wrap")
    @classmethod
    def _as_its_family(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(value, dict) or "family" not in value:
            return handler(value)
        family = FAMILIES.get(value["family"])
        if family is None or not issubclass(family, cls):
            raise ValueError(f"'{value['family']}' is no family of {cls.__name__}")
        return handler(value) if family is cls else family.model_validate(value)

    def with_weights(self, weights: Arrays) -> Self:
        return self.model_copy(update={"weights": weights})
