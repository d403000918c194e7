"""Every text lies between CLS and SEP, so every run of selected tokens has a neighbour on each side."""

from collections.abc import Mapping

import numpy as np

from blankverse.configs.settings import Count
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.rows import RawRows
from blankverse.objectives.masked.mlm.host import MlmHost
from blankverse.objectives.masked.mlm.selection import run_edges
from blankverse.objectives.masked.mlm.settings import Masking, MlmSettings


class SboSettings(MlmSettings):
    masking: Masking = "span"
    """As in `mlm`."""
    boundary_targets: Count = 15
    """How many of a span's first tokens are predicted from its boundary."""
    offset_width: Count = 200
    """Width of the embedding of a token's place in its span."""


class SboHost(MlmHost):
    settings_schema = SboSettings
    device_half = "blankverse.objectives.masked.sbo.device:SboDevice"
    settings: SboSettings

    @property
    def fields(self) -> Mapping[str, Field]:
        fields = super().fields
        return {**fields, **dict.fromkeys(("before", "after"), fields["selected"]), "boundary_scored": fields["scored"]}

    def make_batch(self, rows: RawRows) -> HostBatch:
        batch = super().make_batch(rows)
        selected, scored = batch.arrays["selected"], batch.arrays["scored"]
        first, last = (np.take_along_axis(selected, edge, axis=1) for edge in run_edges(selected, scored))
        is_near = selected - first < self.settings.boundary_targets
        arrays = {"before": (first - 1) * scored, "after": (last + 1) * scored, "boundary_scored": scored & is_near}
        return HostBatch(batch.arrays | arrays, batch.counters)
