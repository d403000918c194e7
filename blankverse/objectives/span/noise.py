"""T5's arithmetic of spans: how many, how long, and which."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int


@dataclass(frozen=True)
class Noise:
    density: float
    mean_span: float

    def counts(self, raw: int) -> tuple[int, int]:
        """Noise tokens and spans in a text of `raw` >= 2 tokens. Python's floats and rounding define them."""
        noise = min(max(round(self.density * raw), 1), raw - 1)
        return noise, max(1, round(noise / self.mean_span))

    def lengths(self, raw: int) -> tuple[int, int]:
        """The lengths of that text's input and target, each with its EOS."""
        noise, spans = self.counts(raw)
        return raw - noise + spans + 1, noise + spans + 1

    def raw_length(self, input_length: int) -> int:
        """The longest text whose input fits."""
        raw = 2
        while self.lengths(raw + 1)[0] <= input_length:
            raw += 1
        return raw - 1 if self.density == 0.5 and self.lengths(raw)[1] > input_length else raw

    def run_lengths(self, draws: Float[np.ndarray, " raw"]) -> Int[np.ndarray, " 2*spans"]:
        """Lengths of kept, noise, ..., kept, noise, chosen uniformly by one draw for each token."""
        noise, spans = self.counts(len(draws))
        return np.stack([_composition(draws[noise:], spans), _composition(draws[:noise], spans)], axis=1).ravel()


def _composition(draws: Float[np.ndarray, " total"], parts: int) -> Int[np.ndarray, " parts"]:
    """Split `total` into positive parts by cutting the gaps that have the lowest draws."""
    cuts = np.sort(draws[1:].argsort()[: parts - 1]) + 1
    return np.diff(np.concatenate([[0], cuts, [len(draws)]]))
