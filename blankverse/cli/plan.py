"""`blankverse plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from blankverse.cli.arguments import AsJson, ConfigName, Hardware, Overrides, objective_of
from blankverse.cli.reporting import logged, print_json
from blankverse.errors import UserError, refuse_flags
from blankverse.launch.compiling import has_compiler, use_no_hardware
from blankverse.launch.targets import GIB, Target
from blankverse.storage.files import check_writable, write_file

if TYPE_CHECKING:
    from blankverse.launch.planning import Footprint, Plan


def plan(
    config: ConfigName,
    overrides: Overrides = None,
    target: Hardware = None,
    mfu: Annotated[float, typer.Option(min=0.001, max=1, help="The share of the peak to assume for the time.")] = 0.4,
    estimate: Annotated[bool, typer.Option("--estimate", help="Estimate the memory, and compile nothing.")] = False,
    hlo: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the compiled step there, as HLO text.")] = None,
    as_json: AsJson = False,
) -> None:
    """See whether a run fits some hardware and how long it would take, with no accelerator and no data.

    Example: blankverse plan llama3-8b --target v6e-256
    """
    objective = objective_of(config, overrides)
    launch, steps = objective.config.launch, objective.config.train.steps
    if (name := target or launch.target) is None:
        raise UserError("name the hardware, as in --target v6e-256.")
    hardware = Target.named(name, launch.slices, launch.gpus_per_host)
    if estimate:
        refuse_flags("--estimate compiles nothing", hlo=hlo)
    if hlo is not None:
        check_writable(hlo, "--hlo", "HloModule jit__update", [config])
    compiles = not estimate and (hardware.is_tpu or hlo is not None or has_compiler(hardware))
    use_no_hardware(hardware, compiles, launch.env)
    from blankverse.launch.planning import Planner

    with logged(as_json):
        if not (compiles or estimate):
            print("The memory is an estimate. With blankverse[cuda], the step is compiled, even with no GPU.\n")
        result = Planner(objective, hardware, compiles).plan(mfu)
        _show(result, steps, mfu)
        if hlo is not None:
            _save_program(result, hlo)
    if as_json:
        alternative = result.alternative and _described(result.alternative)
        print_json(
            {"target": str(hardware), "devices": hardware.devices, "hosts": hardware.hosts}
            | _described(result.footprint)
            | {key: getattr(result, key) for key in ("parameters", "replicated", "flops_per_step", "step_seconds")}
            | {"mfu": mfu, "days": result.step_seconds * steps / 86400, "alternative": alternative}
        )


def _save_program(result: "Plan", path: Path) -> None:
    if result.footprint.program is None:
        raise UserError(f"--hlo {path}: the compiler refused the step, so there is no program. Plan one that fits.")
    write_file(path, result.footprint.program)


def _described(footprint: "Footprint") -> dict[str, Any]:
    layout = footprint.layout
    mesh = layout.mesh._asdict()
    keys = ("fits", "argument_bytes", "temp_bytes", "peak_bytes", "is_estimate", "collectives", "attention")
    return {key: getattr(footprint, key) for key in keys} | {"mesh": mesh, "overrides": layout.overrides()}


def _show(result: "Plan", steps: int, mfu: float) -> None:
    target, own = result.target, result.footprint
    lines = {
        "Target": f"{target}: {target.devices} chip(s) of {target.chip.memory_gib:g} GiB on {target.hosts} host(s)",
        "Model": f"{result.parameters:,} parameters, vocabulary {result.vocab_size:,}",
        "Layout": " ".join(own.layout.overrides()),
        "Memory": f"{_memory(own)}: {'it fits' if own.fits else 'it does not fit'}",
        "Attention": "; ".join(own.attention),
        "Collectives": ", ".join(f"{one['count']} {kind}" for kind, one in own.collectives.items()),
        "Step": f"{result.flops_per_step:.3g} FLOPs for {result.tokens_per_step:,} tokens",
        "Time": f"{result.step_seconds * steps / 86400:,.2f} days for {steps:,} steps at an assumed MFU of {mfu:.0%}",
        "Replicated": ", ".join(f"{name} ({size / GIB:.2f} GiB a chip)" for name, size in result.replicated.items()),
    }
    for title, line in lines.items():
        if line:
            print(f"{title:12} {line}")
    if result.alternative is not None:
        print(f"\nThese fit, in {_memory(result.alternative)}:\n  {' '.join(result.alternative.layout.overrides())}")
    elif not own.fits:
        print(
            "\nNo mesh or number of micro-batches that was tried fits. Use more or larger chips, or lower data.seq_len."
        )


def _memory(footprint: "Footprint") -> str:
    peak, arguments = footprint.peak_bytes / GIB, footprint.argument_bytes / GIB
    return f"{'an estimated ' * footprint.is_estimate}{peak:.2f} GiB a chip ({arguments:.2f} of it state and inputs)"
