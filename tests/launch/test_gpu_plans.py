"""Steps compiled for GPUs with none present. `make test-cuda` installs blankverse[cuda] and names its Python."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from blankverse.kernels.quantization import FP8_CALL
from blankverse.objectives import registry
from tests.support import VARIANTS, objective_settings, settings_for, uses_a_backend

pytestmark = pytest.mark.cuda

WIDTH, FFN, VOCAB, LENGTH, LAYERS = 1024, 3584, 16_000, 512, 2
LLAMA = ["llama3-8b", f"model.width={WIDTH}", f"model.ffn_width={FFN}", f"model.layers={LAYERS}", "model.heads=8"]
LLAMA += [f"data.vocab_size={VOCAB}", f"data.seq_len={LENGTH}", "train.batch_size=8"]
MATRICES = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * FFN) + 2 * VOCAB * WIDTH
SMALL = ["model.width=128", "model.heads=2", "model.layers=1", "data.seq_len=128", "train.batch_size=16"]


def run(*arguments, **variables):
    own = ("JAX_NUM_CPU_DEVICES", "TRITON_INTERPRET")
    environment = {name: value for name, value in os.environ.items() if name not in own} | variables
    result = subprocess.run([os.environ["CUDA_PYTHON"], *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def plan(tmp_path):
    def compile_plan(*arguments, target="h100-8", **variables):
        path = tmp_path / "step.hlo"
        output = run("-m", "blankverse", "plan", *arguments, "--target", target, "--hlo", path, "--json", **variables)
        return json.loads(output), path.read_text()

    return compile_plan


def calls(program, target):
    return len(re.findall(rf'custom_call_target="{target}', program))


def test_an_fsdp_step_gathers_each_matrix_once_in_bfloat16_and_scatters_its_gradient(plan):
    found, program = plan(*LLAMA)
    assert found["fits"] and not found["is_estimate"] and found["attention"][0].endswith("triton")
    assert {"model.remat=none", "model.scan=false"} <= set(found["overrides"])
    collectives = found["collectives"]
    assert collectives.keys() == {"all-gather", "reduce-scatter", "all-reduce"}
    assert collectives["all-gather"]["bytes"] == 2 * MATRICES
    assert collectives["reduce-scatter"]["bytes"] == 2 * MATRICES // 8
    assert collectives["all-reduce"]["bytes"] < 4 * (2 * LAYERS + 2) * WIDTH  # The norms' gradients, and scalars.
    assert calls(program, "triton_kernel_call") == 3 * LAYERS
    assert not re.search(rf"\d,{LENGTH},{LENGTH}\]| scatter\(", program)


def test_a_tensor_parallel_step_all_reduces_four_activations_a_layer_and_moves_no_weight(plan):
    found, _ = plan(*LLAMA, "mesh.fsdp=1", "mesh.tensor=8")
    activation, collectives = 8 * LENGTH * WIDTH, found["collectives"]
    assert collectives.keys() == {"all-reduce"}
    # The embedding's output in bfloat16 and the head's input gradient in float32 are the other two.
    assert collectives["all-reduce"]["bytes"] == pytest.approx((2 * (4 * LAYERS + 1) + 4) * activation, rel=0.01)


@pytest.mark.parametrize("attention", ["triton", "cudnn"])
@pytest.mark.parametrize(("remat", "forward_passes"), [("products", 1), ("attention", 1), ("full", 2)])
def test_remat_runs_attention_again_only_if_told_to_keep_nothing(plan, attention, remat, forward_passes):
    _, program = plan(*LLAMA, f"model.remat={remat}", f"model.attention={attention}", target="h100-1")
    target, backward = ("triton_kernel_call", 2) if attention == "triton" else (r"__cudnn\$fmha", 1)
    assert calls(program, target) == LAYERS * (forward_passes + backward)


def test_the_compiler_gets_our_options_beside_the_users_flags_which_win(plan, tmp_path):
    flags = f"--xla_dump_to={tmp_path}/dump --xla_gpu_enable_latency_hiding_scheduler=false"
    _, program = plan(*LLAMA, "model.attention=cudnn-packed", target="h100-1", XLA_FLAGS=flags)
    (options,) = (path.read_text() for path in tmp_path.glob("dump/*jit__update*.debug_options"))
    assert "xla_gpu_exclude_nondeterministic_ops: true" in options and "latency_hiding_scheduler: true" not in options
    assert calls(program, "__cublas") and "_gemm_fusion" not in program


@pytest.mark.parametrize(("target", "objective"), [("a100-16", "span"), ("h200-8", "mlm"), ("b200-8", "causal")])
def test_every_kind_of_gpu_compiles(plan, target, objective):
    found, program = plan(
        "gpt-tiny", *objective_settings(objective), *SMALL, "model.attention_dropout=0.1", target=target
    )
    assert found["fits"] and calls(program, "triton_kernel_call")


@pytest.mark.wide
@pytest.mark.parametrize("objective", [*registry.objectives(), *VARIANTS])
def test_every_objectives_step_compiles_for_a_mesh(plan, objective):
    found, program = plan("gpt-tiny", *settings_for(objective, *SMALL, "mesh.fsdp=2", "mesh.tensor=2"))
    assert found["fits"] and bool(calls(program, "triton_kernel_call")) == uses_a_backend(objective)


@pytest.mark.parametrize("preset", ["gemma2", "olmo3"])
def test_soft_caps_wide_heads_and_mixed_windows_run_in_triton(plan, preset):
    shape = ["model.head_width=256", "model.kv_heads=1", "model.layers=4", "model.window=63"]
    found, program = plan("llama-tiny", f"model.preset={preset}", *SMALL, *shape, "train.batch_size=8", target="h100-1")
    assert [one.split()[-1] for one in found["attention"]] == ["triton"] * 2 and calls(program, "triton_kernel_call")


FP8 = re.escape(FP8_CALL)


@pytest.mark.parametrize("mesh", [[], ["mesh.context=2", "mesh.tensor=2"]], ids=["fsdp", "context and tensor"])
def test_every_matmul_of_a_block_is_a_real_fp8_call_and_the_heads_are_not(plan, mesh):
    _, program = plan(*LLAMA, "train.quantization=fp8", "train.batch_size=16", *mesh)
    assert calls(program, FP8) == 3 * 7 * LAYERS
    assert calls(program, r'__cublas[^"]*(?<!f8)"') == 3 + 1  # The head's, and the embeddings' gradient.
    assert re.search(r"f8e4m3fn\S+ all-gather", program.replace(")", ""))


def test_context_parallelism_exchanges_four_activations_in_each_pass_and_gathers_only_weights(plan):
    found, program = plan(*LLAMA, "mesh.context=4", "train.batch_size=4")
    collectives = found["collectives"]
    assert collectives["all-to-all"]["bytes"] == 2 * 4 * LAYERS * (2 * 4 * LENGTH * WIDTH // 8)
    assert collectives["all-gather"]["bytes"] == 2 * MATRICES and calls(program, "triton_kernel_call") == 3 * LAYERS


def test_sharded_queries_run_in_triton(plan):
    found, program = plan("llama-tiny", *SMALL, "mesh.context=8")
    assert "1/8 of the queries: triton" in found["attention"][0] and calls(program, "triton_kernel_call") == 3
    assert "collective-permute" in found["collectives"]


@pytest.mark.parametrize(
    ("settings", "target"),
    [([], "a100-8"), (["train.quantization=fp8", "mesh.expert=4", "mesh.tensor=2"], "h100-8")],
    ids=["bfloat16", "fp8 and expert parallelism"],
)
def test_experts_run_in_triton_with_no_scatter(plan, settings, target):
    found, program = plan("moe-tiny", *SMALL, "model.expert_width=256", *settings, target=target)
    assert found["grouped_matmul"] == "triton" and found["active_parameters"] < found["parameters"]
    assert calls(program, "triton_kernel_call") >= 3 + 9
    # XLA inverts a permutation by scattering its integers, which needs no atomics.
    assert all(re.search(r"= s32.*unique_indices=true", line) for line in program.splitlines() if " scatter(" in line)
    assert bool(re.search(r"triton_kernel_call.*f8e5m2", program)) == bool(settings)


@pytest.mark.wide
def test_a_long_row_that_does_not_fit_gets_context_parallelism(plan):
    found, _ = plan("llama3-8b", "model.layers=8", "data.seq_len=524288", "train.batch_size=8", target="h100-8")
    assert not found["fits"] and found["alternative"]["fits"] and found["alternative"]["mesh"]["context"] > 1


@pytest.mark.wide
def test_a_step_that_does_not_fit_gets_micro_batches_or_a_mesh_that_compile(plan):
    found, _ = plan(*LLAMA, "train.batch_size=16384", target="h100-1")
    assert not found["fits"] and "model.remat=full" in found["overrides"]
    assert found["alternative"]["fits"] and not found["alternative"]["is_estimate"]
    assert "train.microbatches=1" not in found["alternative"]["overrides"]


@pytest.mark.parametrize(
    ("model", "milliseconds", "gibibytes"),
    [("ModernBERT-base", 52, 17), ("BERT-base", 40, 13), ("T5-base", 42, 14), ("Llama-1B", 200, 40)],
)
def test_the_compiled_steps_do_no_more_work_outside_attention_than_they_did(model, milliseconds, gibibytes):
    """The bound is counted from the program, so it is the same on any machine."""
    row = run(Path(__file__).parents[2] / "benchmarks/lower_bound.py", model).splitlines()[-1]
    _, memory, useful, matmuls, _, bound, _ = row.strip("| ").split(" | ")
    assert 0.85 * float(useful) < float(matmuls) < float(bound) <= milliseconds and float(memory) <= gibibytes


def test_the_bound_for_experts_is_within_one_and_a_half_times_their_dense_twins():
    rows = run(Path(__file__).parents[2] / "benchmarks/lower_bound.py", "MoE-layers", "Dense-twin").splitlines()[-2:]
    (sparse_matmuls, _, sparse), (dense_matmuls, _, dense) = (map(float, row.split(" | ")[3:6]) for row in rows)
    assert dense_matmuls < sparse_matmuls < 1.1 * dense_matmuls and sparse < 1.5 * dense
