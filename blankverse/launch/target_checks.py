"""Refusing a target that cannot run a config, without JAX."""

from blankverse.configs.quantization import check_quantization
from blankverse.configs.timeline import Timeline, naming_errors
from blankverse.launch.aot import compute_capability
from blankverse.launch.targets import Target
from blankverse.parallel.axes import check_ramp_divides, resolve_mesh_shape


def check_target(timeline: Timeline, target: Target, after_step: int = 0) -> None:
    """Check the mesh and the number format of each phase that ends after a step."""
    hint = f"{target} has {target.devices}. Change the mesh."
    for phase in timeline.phases[timeline.index(after_step + 1) :]:
        with naming_errors(phase.name):
            check_ramp_divides(phase, resolve_mesh_shape(phase.config, target.devices, target.slices, hint), after_step)
            check_quantization(phase.config.train, target.chip.kind, 0 if target.is_tpu else compute_capability(target))
