"""Each objective's step as it is lowered for a GPU, which needs neither a GPU nor its plug-in."""

import math
import re

import jax
import pytest

from blankverse.objectives import registry
from tests.support import VARIANTS, Rig

SCATTER = re.compile(r'"stablehlo.scatter".*?unique_indices = (\w+).*?\}\) : \(tensor<[\dx]*([a-z]+)\d+>', re.DOTALL)
SUM = re.compile(r"stablehlo.reduce\(.*?stablehlo.add across dimensions = \[(.*?)\] : \(tensor<([\dx]*)xbf16>")
IN_CI = ("causal", "nsp", "span", "plm", "experts")


@pytest.mark.parametrize(
    "objective",
    [
        pytest.param(one, marks=[pytest.mark.wide] * (one not in IN_CI))
        for one in (*registry.objectives(), *VARIANTS, "experts")
    ],
)
def test_no_gradient_needs_atomics_or_is_summed_in_bfloat16(objective):
    """XLA would make a float scatter deterministic at a great cost, and really does add bfloat16 in bfloat16."""
    settings = ["causal", "model.experts=4", "model.ffn_dropout=0.1"] if objective == "experts" else [objective]
    rig = Rig(*settings, "model.dtype=bfloat16", "model.dropout=0.1")
    steps = rig.steps
    traced = jax.jit(steps.gradient).trace(steps.abstract_state.variables, rig.batch([]), steps.loss_weights(1, 1000))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    scatters = SCATTER.findall(program)
    assert len(scatters) == program.count('"stablehlo.scatter"')
    assert all(is_unique == "true" or kind in ("i", "ui") for is_unique, kind in scatters)
    for axes, shape in SUM.findall(program):
        sizes = list(map(int, shape.split("x")))
        assert math.prod(sizes[int(axis)] for axis in re.findall(r"\d+", axes)) == 1, shape
