"""Whether an encoder predicts a masked token at its own position, or at the one before it as a decoder does."""

from typing import ClassVar

from blankverse.configs.settings import Settings


class AlignmentSettings(Settings):
    """The settings of an objective that can be trained either way.

    Attributes:
        keeps_decoder_shift: Whether `shift` is on by default for a model that was a decoder.
    """

    keeps_decoder_shift: ClassVar[bool] = False

    shift: bool = False
    """Predict each token at the position before it, as a decoder does. See [adaptation](adaptation.md#the-shift)."""


def is_shifted(settings: Settings) -> bool:
    return isinstance(settings, AlignmentSettings) and settings.shift


def inherit_shift(schema: type[Settings], earlier: Settings, earlier_stack: str) -> dict[str, bool]:
    """Return the default settings of an objective that continues a model which was trained with `earlier`."""
    if not issubclass(schema, AlignmentSettings):
        return {}
    return {"shift": True} if is_shifted(earlier) or (earlier_stack == "decoder" and schema.keeps_decoder_shift) else {}
