"""The base class and the value types of every group of settings."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator
from pydantic.fields import FieldInfo


def _parse_integer(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    # Accept `train.steps=1e5`. Pydantic still refuses a fraction.
    if isinstance(value, str) and "e" in value.lower():
        with contextlib.suppress(ValueError):
            return float(value)
    return value


Count = Annotated[int, Field(gt=0), BeforeValidator(_parse_integer)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_parse_integer)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]


def must_match(pattern: str, hint: str) -> AfterValidator:
    """Return a validator that gives `hint` for a mismatch, where pydantic would show the regular expression."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(f"not a valid value. {hint}")
        return text

    return AfterValidator(check)


def must_be(description: str) -> WrapValidator:
    """Return a validator that gives a union one error message, where pydantic would report each member type."""

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"should be {description}") from None

    return WrapValidator(check)


def resolve_count(value: float, total: int) -> int:
    """Interpret a setting as a fraction of `total` if it is under 1, and otherwise as a count."""
    return round(value * total if value < 1 else value)


class Settings(BaseModel):
    """A frozen pydantic model of a group of settings, which refuses unknown keys.

    Subclass it to declare an objective's settings: each annotated attribute becomes a key under `objective`, and its
    docstring becomes the key's description.

    Attributes:
        ignores: Glob patterns of the keys in other sections that have no effect with this objective.
        conditions: The `Needs` marks that this objective adds to keys in other sections.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    ignores: ClassVar[tuple[str, ...]] = ()
    conditions: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @classmethod
    def all_fields(cls) -> dict[str, FieldInfo]:
        """Return every key that the group can have, including those that plug-ins add."""
        return cls.model_fields

    def for_batch_size(self, batch_size: int) -> Self:
        """Return an objective's settings with the defaults that depend on `train.batch_size` filled in."""
        return self

    def scheduled_changes(self, steps: int) -> Mapping[int, tuple[str, Mapping[str, Any]]]:
        """Return the phases that an objective's own settings ask for, in a run of `steps` steps.

        Returns:
            For the first step of each, the key that sets that step and the settings that hold from then on.
        """
        return {}
