"""Targets and plans. Those marked `tpu` compile with libtpu, which `make test-tpu` puts on the path."""

import json
import math
import os
import re
import subprocess
import sys

import jax
import pytest
from orbax.checkpoint import v1 as ocp

from blankverse.errors import UserError
from blankverse.kernels.attention.dispatch import Attention, Backends
from blankverse.kernels.experts.megablox import Megablox
from blankverse.kernels.experts.xla import XlaGrouped
from blankverse.launch.aot import count_collectives
from blankverse.launch.targets import GIB, Target
from blankverse.objectives import registry
from tests.support import VARIANTS, Rig, cli, settings_for, uses_a_backend


@pytest.mark.parametrize(
    ("name", "shape", "chips", "hosts"),
    [
        ("v4-8", "2x2x1", 4, 1),
        ("v4-32", "2x2x4", 16, 4),
        ("v5p-1024", "8x8x8", 512, 128),
        ("v5p-1920", "4x12x20", 960, 240),
        ("v5p-12288", "16x16x24", 6144, 1536),
        ("v5litepod-8", "2x4", 8, 1),
        ("v6e-256", "16x16", 256, 64),
        ("H100", "8", 8, 1),
        ("a100-40gb-64", "64", 64, 8),
    ],
)
def test_a_targets_name_gives_its_published_shape(name, shape, chips, hosts):
    target = Target.from_name(name)
    assert (target.shape, target.devices, target.hosts) == (shape, chips, hosts)


@pytest.mark.parametrize(
    ("name", "alternative"),
    [
        *((name, "v6e-256") for name in ("v6e", "v3-8", "h100-0", "")),
        ("v6e-12", "8, 16"),
        ("v4-100", "64, 128"),
        ("h100-12", "launch.gpus_per_host"),
    ],
)
def test_a_target_that_does_not_exist_is_refused(name, alternative):
    with pytest.raises(UserError, match=f"{name}.*{alternative}"):
        Target.from_name(name)


def run_plan(*arguments):
    return json.loads(cli("plan", *arguments, "--json").stdout)


def test_a_gpu_plan_is_labeled_an_estimate_and_has_the_closed_forms():
    plan = run_plan("llama3-8b", "--target", "h100-64", "--mfu", 0.5)
    parameters, tokens = 8_030_261_248, 256 * 8192
    assert (plan["parameters"], plan["is_estimate"], plan["fits"], plan["replicated"]) == (parameters, True, True, {})
    assert plan["argument_bytes"] == pytest.approx(12 * parameters / 64, rel=0.01)
    flops = 6 * (parameters - 128256 * 4096) * tokens + 6 * 32 * 4096 * 8192 * tokens
    assert plan["flops_per_step"] == pytest.approx(flops, rel=1e-3)
    assert plan["days"] == pytest.approx(500_000 * flops / (0.5 * 64 * 989e12) / 86400, rel=1e-3)


def test_a_plan_takes_the_vocabulary_of_the_run_that_it_starts_from(run):
    plan = run_plan("gpt-tiny", f"model.init_from={run}", "data.seq_len=32", "--target", "h100-1")
    saved = ocp.load(run / "checkpoints/12", checkpointable_name="params")
    assert plan["parameters"] == sum(value.size for value in saved.values())


@pytest.mark.parametrize(("flags", "message"), [([], "blankverse[cuda]"), (["--estimate"], "error: --hlo")])
def test_a_program_cannot_be_saved_without_compiling_it(flags, message, tmp_path):
    result = cli("plan", "gpt-tiny", "--target", "h100-1", "--hlo", tmp_path / "step.hlo", *flags)
    assert result.exit_code == 2 and message in result.stderr and not list(tmp_path.iterdir())


def test_a_tpu_is_planned_without_its_compiler_on_request():
    plan = run_plan("bert-large", "--target", "v4-32", "--estimate")
    assert (plan["is_estimate"], plan["fits"], plan["hosts"]) == (True, True, 4)
    assert plan["argument_bytes"] / GIB == pytest.approx(3.75, abs=0.01)  # As libtpu finds.


def test_a_plan_that_does_not_fit_flags_what_is_replicated_and_offers_overrides_that_do():
    shown = cli("plan", "llama3-8b", "mesh.data=8", "mesh.fsdp=1", "--target", "h100").stdout
    assert "estimated" in shown and "not fit" in shown
    assert "backbone.embeddings.tokens (1.96 GiB" in shown
    assert run_plan("llama3-8b", *shown.splitlines()[-1].split(), "--target", "h100")["fits"]
    assert run_plan("llama3-70b", "--target", "a100-40gb")["alternative"] is None


def test_collectives_are_counted_from_a_programs_text():
    program = """
%all-reduce-scatter.1 (input: f32[8,128]) -> f32[2,128] {
  %all-reduce.5 = f32[8,128]{1,0} all-reduce(%input), to_apply=%add
}

ENTRY %main (a: bf16[2,128]) -> f32[] {
  %all-gather.1 = bf16[8,128]{1,0:T(8,128)(2,1)} all-gather(%a), channel_id=3, dimensions={0}
  %all-gather.2 = bf16[8,128]{1,0:T(8,128)(2,1)S(1)} all-gather(%a), channel_id=3, dimensions={0}
  %sum = (f32[], s32[4]{0}) all-reduce(%b, %c), to_apply=%add
  %start.1 = ((bf16[2,8], bf16[2,4]), (bf16[8,8], bf16[8,4])) all-gather-start(%a, %d), channel_id=4
  %start.2 = ((f32[]), f32[]) all-reduce-start(%b), channel_id=1, to_apply=%add
  %start.3 = f32[] all-reduce-start(%b), channel_id=1, to_apply=%add
  %other = f32[] add(%all-gather.1, %sum)
}
"""
    assert count_collectives(program) == {
        "all-gather": {"count": 2, "bytes": 2048 + 192},
        "all-reduce": {"count": 3, "bytes": 28},
        "reduce-scatter": {"count": 1, "bytes": 4096},
    }


def compile_plan(*arguments):
    """Run `plan` in a separate process, which must set libtpu's other variables itself."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    command = [sys.executable, "-m", "blankverse", "plan", *arguments, "--json"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


SMALL = ["model.width=256", "model.heads=2", "model.scan=true", "data.seq_len=256", "train.batch_size=32"]
IN_CI = {"causal": "v6e-16", "mlm": "v4-32", "span": "v5e-16"}


@pytest.mark.parametrize(
    "objective",
    [pytest.param(one, marks=() if one in IN_CI else pytest.mark.wide) for one in (*registry.objectives(), *VARIANTS)],
)
def test_every_objectives_gradient_lowers_for_a_tpu_with_its_kernels(objective):
    assert ("tpu_custom_call" in lower_for_a_tpu(objective)[0]) == uses_a_backend(objective)


@pytest.mark.wide
@pytest.mark.parametrize(
    "preset", ["mistral", "smollm3", "starcoder2", "gemma2", "gemma3", "olmo3", "t5gemma", "xlm-roberta"]
)
def test_a_family_runs_all_its_attention_in_splash(preset):
    objective = {"t5gemma": "span", "xlm-roberta": "mlm"}.get(preset, "causal")
    program, backends = lower_for_a_tpu(objective, f"model.preset={preset}", "model.layers=6")
    assert "tpu_custom_call" in program and backends == {"splash"}


@pytest.mark.parametrize(
    ("settings", "kernel", "uses_int8"),
    [
        (["mesh.fsdp=1", "mesh.expert=2", "mesh.context=2"], Megablox(), False),
        pytest.param(["train.quantization=int8"], XlaGrouped(), True, marks=pytest.mark.wide),
    ],
    ids=["megablox and sharded queries", "int8"],
)
def test_experts_lower_for_a_tpu(settings, kernel, uses_int8):
    program, backends = lower_for_a_tpu("causal", "model.preset=mixtral", *settings, grouped_matmul=kernel)
    assert backends == {"splash"} and ("tgmm" in program) == (kernel.name == "megablox")
    assert bool(re.search(r"dot_general.*xi8>.*xi8>.*xi32>", program)) == uses_int8


def lower_for_a_tpu(objective, *overrides, grouped_matmul=None):
    """This needs no libtpu. It finds what JAX or Pallas refuses, but not what the compiler does."""
    settings = [*SMALL, "mesh.fsdp=4", "mesh.tensor=2", "model.dtype=bfloat16", *overrides]
    rig = Rig(objective, *settings, devices=8, attention=Attention(Backends("auto", "tpu")))
    steps, batch = rig.steps, rig.batch([])
    steps.grouped_matmul = grouped_matmul or steps.grouped_matmul
    with jax.set_mesh(steps.mesh):
        traced = jax.jit(steps.gradient).trace(steps.abstract_state.variables, batch, steps.loss_weights(1, 1000))
        program = traced.lower(lowering_platforms=("tpu",)).as_text()
    return program, {choice.backend.name for choice in steps.attention.choices.values()}


@pytest.mark.tpu
@pytest.mark.parametrize(
    ("objective", "target"),
    [
        pytest.param(objective, target, marks=() if IN_CI.get(objective) == target else pytest.mark.wide)
        for objective in (*registry.objectives(), *VARIANTS)
        for target in ("v4-32", "v5e-16", "v5p-32", "v6e-16")
    ],
)
def test_every_objectives_step_compiles_for_a_slice(objective, target):
    mesh = ["mesh.fsdp=4", "mesh.tensor=2", "launch.slices=2" if objective == "causal" else "model.remat=attention"]
    plan, _ = compile_plan("gpt-tiny", *settings_for(objective, *SMALL, *mesh), "--target", target)
    assert plan["fits"] and not plan["is_estimate"] and plan["temp_bytes"] > 0
    assert math.prod(plan["mesh"].values()) == plan["devices"] == (32 if objective == "causal" else 16)
    assert any(line.endswith("splash") for line in plan["attention"]) == uses_a_backend(objective)
    assert {"all-gather", "all-reduce"} <= plan["collectives"].keys()
    assert 12 * plan["parameters"] / 8 <= plan["argument_bytes"] < 12 * plan["parameters"]


@pytest.mark.tpu
@pytest.mark.parametrize(
    ("chips", "width", "vocab", "padded", "length"),
    [(16, 1024, 16_000, 16_384, 256), pytest.param(256, 4096, 128_256, 131_072, 8192, marks=pytest.mark.wide)],
)
def test_llamas_step_gathers_in_bfloat16_scatters_its_gradients_and_moves_nothing_else(
    chips, width, vocab, padded, length
):
    shape = [
        f"model.width={width}",
        f"model.ffn_width={width * 7 // 2}",
        f"model.heads={width // 128}",
        f"model.kv_heads={width // 512}",
    ]
    job = [f"data.vocab_size={vocab}", f"data.seq_len={length}", f"train.batch_size={chips}", "model.remat=full"]
    plan, _ = compile_plan("llama3-8b", *shape, *job, "--target", f"v6e-{chips}")
    found, block = plan["collectives"], 13 * width**2
    assert found.keys() == {"all-gather", "reduce-scatter", "all-reduce"}
    # A block's seven matrices come once on the way forward and once on the way back, and each of two tables once.
    assert found["all-gather"] == {"count": 16, "bytes": 2 * (2 * block + 2 * vocab * width)}
    assert found["reduce-scatter"] == {"count": 9, "bytes": 2 * (block + 2 * padded * width) // chips}
    assert found["all-reduce"]["bytes"] < 4 * 4 * width  # Three norms' gradients, and scalars.
    assert plan["argument_bytes"] + plan["temp_bytes"] < 6.5 * GIB


@pytest.mark.tpu
@pytest.mark.wide
def test_a_step_that_does_not_fit_gets_overrides_that_compile():
    job = ["gpt2-xl", "mesh.fsdp=1", "model.remat=none", "train.batch_size=256", "--target", "v5e-16"]
    plan, log = compile_plan(*job)
    assert not plan["fits"] and plan["argument_bytes"] + plan["temp_bytes"] > 16 * GIB and plan["replicated"]
    assert plan["alternative"]["fits"] and not plan["alternative"]["is_estimate"]
    assert plan["alternative"]["peak_bytes"] <= 16 * GIB
    assert 2 <= log.count("Compiling for") <= 4
