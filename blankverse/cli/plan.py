"""The `plan` command."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from blankverse.cli.arguments import AsJson, ConfigName, Hardware, Overrides, load_objective
from blankverse.cli.output import print_json, show_logs
from blankverse.errors import UserError, refuse_flags
from blankverse.launch.aot import configure_aot, has_compiler
from blankverse.launch.targets import GIB, Target
from blankverse.storage.files import check_writable, write_file

if TYPE_CHECKING:
    from blankverse.launch.planner import Footprint, StepPlan
    from blankverse.trainer.phase_table import PhaseSummary


def plan(
    config: ConfigName,
    overrides: Overrides = None,
    target: Hardware = None,
    mfu: Annotated[float, typer.Option(min=0.001, max=1, help="The model FLOPs utilization to assume.")] = 0.4,
    estimate: Annotated[bool, typer.Option("--estimate", help="Estimate memory without compiling.")] = False,
    hlo: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the compiled step as HLO text.")] = None,
    as_json: AsJson = False,
) -> None:
    """Predict a run's memory and duration on given hardware. This needs no accelerator or data.

    Example: blankverse plan llama3-8b --target v6e-256
    """
    objective = load_objective(config, overrides)
    launch, timeline = objective.config.launch, objective.timeline
    if (name := target or launch.target) is None:
        raise UserError("no hardware was given. Add --target, as in --target v6e-256.")
    hardware = Target.from_name(name, launch.slices, launch.gpus_per_host)
    if estimate:
        refuse_flags("--estimate compiles nothing", hlo=hlo)
    if hlo is not None:
        check_writable(hlo, "--hlo", "HloModule jit__update", [config])
    compiles = not estimate and (hardware.is_tpu or hlo is not None or has_compiler(hardware))
    configure_aot(hardware, compiles, launch.env)
    from blankverse.launch.planner import plan_phases
    from blankverse.trainer.phase_table import format_phases, summarize_planned_phases

    with show_logs(as_json):
        if not (compiles or estimate):
            print("The memory is an estimate. With blankverse[cuda], the step is compiled, even with no GPU.\n")
        plans = plan_phases(objective, hardware, compiles, mfu)
        # The phase that needs the most memory stands for the run.
        result = max(plans, key=lambda plan: (not plan.footprint.fits, plan.footprint.peak_bytes))
        days = [
            plan.step_seconds * phase.batches.rows(phase.first_step - 1, phase.last_step) / phase.batches.size / 86400
            for plan, phase in zip(plans, timeline.phases, strict=True)
        ]
        summaries = summarize_planned_phases(objective)
        _print_plan(plans, result, f"{sum(days):,.2f} days for {timeline.steps:,} steps at an assumed MFU of {mfu:.0%}")
        if len(plans) > 1 or summaries[0].sources:
            print(f"\n{format_phases(summaries)}")
        if hlo is not None:
            if result.footprint.program is None:
                raise UserError(f"--hlo {hlo}: the compiler rejected the step. Use a layout that fits.")
            write_file(hlo, result.footprint.program)
    if as_json:
        alternative = result.alternative and _footprint_to_json(result.alternative)
        print_json(
            {"target": str(hardware), "devices": hardware.devices, "hosts": hardware.hosts}
            | _footprint_to_json(result.footprint)
            | {
                key: getattr(result, key)
                for key in ("parameters", "active_parameters", "grouped_matmul", "quantization")
            }
            | {key: getattr(result, key) for key in ("replicated", "flops_per_step", "step_seconds")}
            | {"mfu": mfu, "days": sum(days), "alternative": alternative}
            | {"phases": [_phase_to_json(one, plans[one.number - 1], days[one.number - 1]) for one in summaries]}
        )


def _phase_to_json(summary: "PhaseSummary", plan: "StepPlan", days: float) -> dict[str, Any]:
    sources = {name: use._asdict() for name, use in summary.sources.items()}
    alternative = plan.alternative and _footprint_to_json(plan.alternative)
    timing = {"step_seconds": plan.step_seconds, "days": days, "alternative": alternative}
    return dataclasses.asdict(summary) | {"sources": sources} | _footprint_to_json(plan.footprint) | timing


def _footprint_to_json(footprint: "Footprint") -> dict[str, Any]:
    keys = ("fits", "argument_bytes", "temp_bytes", "peak_bytes", "is_estimate", "collectives", "attention")
    layout = {"mesh": footprint.layout.mesh._asdict(), "overrides": footprint.layout.overrides()}
    return {key: getattr(footprint, key) for key in keys} | layout


def _print_plan(plans: Sequence["StepPlan"], result: "StepPlan", time: str) -> None:
    target, footprint = result.target, result.footprint
    kernel = result.grouped_matmul
    lines = {
        "Target": f"{target}: {target.devices} chip(s) of {target.chip.memory_gib:g} GiB on {target.hosts} host(s)",
        "Model": f"{result.parameters:,} parameters, vocabulary {result.vocab_size:,}",
        "Layout": " ".join(footprint.layout.overrides()),
        "Memory": _format_verdict(footprint),
        "Attention": "; ".join(footprint.attention),
        "Experts": f"{result.active_parameters:,} parameters active; {kernel}" if kernel else "",
        "Quantization": "" if result.quantization == "none" else f"{result.quantization} in the blocks' matmuls",
        "Collectives": ", ".join(f"{totals['count']} {kind}" for kind, totals in footprint.collectives.items()),
        "Step": f"{result.flops_per_step:.3g} FLOPs for {result.tokens_per_step:,} tokens",
        "Time": time,
        "Replicated": ", ".join(f"{name} ({size / GIB:.2f} GiB per chip)" for name, size in result.replicated.items()),
    }
    if len(plans) > 1:
        lines["Layout"] += f" (phase {plans.index(result) + 1}, which needs the most memory)"
        lines |= {f"Phase {number}": _format_verdict(plan.footprint) for number, plan in enumerate(plans, 1)}
    for title, line in lines.items():
        if line:
            print(f"{title:12} {line}")
    phases_by_advice = defaultdict[str, list[str]](list)
    for number, plan in enumerate(plans, 1):
        if not plan.footprint.fits:
            phases_by_advice[_format_advice(plan.alternative)].append(str(number))
    for advice, numbers in phases_by_advice.items():
        print("\n" + (advice if len(numbers) == len(plans) else f"Phase {', '.join(numbers)}: {advice}"))


def _format_advice(alternative: "Footprint | None") -> str:
    if alternative is None:
        return "No mesh and micro-batch count that was tried fits. Use more or larger chips, or lower data.seq_len."
    return f"These settings fit, in {_format_memory(alternative)}:\n  {' '.join(alternative.layout.overrides())}"


def _format_verdict(footprint: "Footprint") -> str:
    return f"{_format_memory(footprint)}: {'it fits' if footprint.fits else 'it does not fit'}"


def _format_memory(footprint: "Footprint") -> str:
    text = f"{footprint.peak_bytes / GIB:.2f} GiB per chip ({footprint.argument_bytes / GIB:.2f} for state and inputs)"
    return f"an estimated {text}" if footprint.is_estimate else text
