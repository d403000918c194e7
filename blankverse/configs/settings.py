"""What every group of settings is made from."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator
from pydantic.fields import FieldInfo


def _whole_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    # Lets `train.steps=1e5` through; pydantic still refuses a fraction.
    if isinstance(value, str) and "e" in value.lower():
        with contextlib.suppress(ValueError):
            return float(value)
    return value


Count = Annotated[int, Field(gt=0), BeforeValidator(_whole_number)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]


def must_match(pattern: str, hint: str) -> AfterValidator:
    """Pydantic's own message would show the user a regular expression."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(f"that is not understood. {hint}")
        return text

    return AfterValidator(check)


def must_be(description: str) -> WrapValidator:
    """Give a union of types one error message. Pydantic reports each member, under a key that names it."""

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"should be {description}") from None

    return WrapValidator(check)


def resolve_count(value: float, whole: int) -> int:
    """Read a setting that is a share of `whole` when under 1, and otherwise a count."""
    return round(value * whole if value < 1 else value)


class Settings(BaseModel):
    """A frozen group of settings that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    ignores: ClassVar[tuple[str, ...]] = ()
    """For an objective's settings: patterns of the keys in other sections that have no effect with this objective."""
    conditions: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """For an objective's settings: the `Needs` marks that it adds to keys in other sections."""

    @classmethod
    def all_fields(cls) -> dict[str, FieldInfo]:
        """Return every key that the group can have, including those that plug-ins add."""
        return cls.model_fields

    def for_batch_size(self, batch_size: int) -> Self:
        """For an objective's settings: fill in the defaults that follow from `train.batch_size`."""
        return self
