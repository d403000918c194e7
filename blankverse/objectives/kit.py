"""The public building blocks for an objective in another package. These names are stable across releases.

An objective is a `HostHalf`, which turns raw rows of tokens into a batch with NumPy, and a `DeviceHalf`, which computes
that batch's losses with JAX. See docs/extending.md for complete examples. Importing this module imports JAX.
"""

from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.fim import FimSettings
from blankverse.data_pipeline.rows import NO_TOKEN, RawRows, RowShape
from blankverse.errors import UserError
from blankverse.models.auxiliary import Ratio
from blankverse.models.backbones import Decoder, Encoder, EncoderDecoder
from blankverse.models.context import Context
from blankverse.models.heads import BinaryHead, VocabularyHead
from blankverse.models.layers import Linear, Norm
from blankverse.models.parameters import parameter
from blankverse.objectives.device_half import DeviceHalf, Losses, row_losses, softmax_losses, tokens_of
from blankverse.objectives.host_half import HostHalf, Infilling, View
from blankverse.objectives.packing import frame, positions_of

__all__ = [
    "NO_TOKEN",
    "BinaryHead",
    "Context",
    "Decoder",
    "DeviceHalf",
    "Encoder",
    "EncoderDecoder",
    "Field",
    "FimSettings",
    "HostBatch",
    "HostHalf",
    "Infilling",
    "Linear",
    "Losses",
    "Norm",
    "Ratio",
    "RawRows",
    "RowShape",
    "Settings",
    "UserError",
    "View",
    "VocabularyHead",
    "frame",
    "parameter",
    "positions_of",
    "row_losses",
    "softmax_losses",
    "tokens_of",
]
