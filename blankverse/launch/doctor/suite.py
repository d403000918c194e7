"""The full sequence of checks."""

import contextlib
import functools
from collections.abc import Callable

from blankverse.configs.schema import Config
from blankverse.distributed.hosts import Hosts, initialize_distributed
from blankverse.errors import RunError, first_line
from blankverse.launch.doctor import hardware, kernels, storage
from blankverse.launch.doctor.checks import Check, Checklist, NotApplicableError
from blankverse.launch.doctor.tiny_run import RECIPES, TinyRun
from blankverse.parallel.xla_flags import configure_runtime

_MAX_SECONDS_PER_CHECK = 300.0
_REINSTALL = "Install blankverse, with the extra for this accelerator, in a new environment."
_SHARED_FOLDER = "Put run.dir on a disk that all hosts share or in a bucket, and check its permissions and free space."


def run_checks(config: Config, run_dir: str | None, on_result: Callable[[Check], None]) -> list[Check]:
    """Run every check on the hosts of `config.cluster`. Storage is checked for `run_dir` and the config's data."""
    configure_runtime()
    cluster = config.cluster
    cluster = cluster.model_copy(update={"start_seconds": min(cluster.start_seconds, _MAX_SECONDS_PER_CHECK)})
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(initialize_distributed(cluster))
        except (RunError, RuntimeError) as error:
            remedy = "Start doctor on every host at once, and check that each can reach the coordinator's port."
            on_result(failure := Check("hosts", "failed", first_line(error), remedy))
            return [failure]
        checklist = Checklist(hosts, on_result)
        checklist.run("versions", lambda: hardware.check_versions(hosts), _REINSTALL)
        for files, section in config.data.all_sets().values():
            if files.files is not None:
                remedy = "Check the path on every host, and for a bucket the hosts' credentials."
                checklist.run(f"{section}.files", functools.partial(storage.check_data, files, section), remedy)
        # Without the right devices, the other results would only mislead.
        if checklist.run("devices", lambda: hardware.check_devices(cluster), _REINSTALL):
            _check_computation(checklist, run_dir, hosts)
        return checklist.results


def _check_computation(checklist: Checklist, run_dir: str | None, hosts: Hosts) -> None:
    checklist.run("matmul", hardware.check_matmul, _REINSTALL)
    links = "Check the network between the hosts. On GPUs, NCCL_DEBUG=INFO shows the links that are used."
    checklist.run("collectives", hardware.check_collectives, links)
    failed_kernels = kernels.check_attention(checklist)
    kernels.check_grouped_matmul(checklist)
    checklist.run("8-bit matmul", kernels.check_quantized_matmul, "Train without train.quantization.")
    tiny_run = functools.cache(lambda stack: TinyRun(stack, failed_kernels))
    for stack in RECIPES:
        checklist.run(f"training: {stack}", lambda: tiny_run(stack).check_reproducible(), _REINSTALL)  # noqa: B023

    with storage.scratch_folder(run_dir, hosts) as folder:
        is_shared = hosts.count == 1
        if run_dir is not None:
            is_shared = checklist.run("run.dir", lambda: storage.check_run_folder(folder, hosts), _SHARED_FOLDER)

        def check_save() -> str:
            if not is_shared:
                raise NotApplicableError("it needs a run.dir that every host can write to")
            return tiny_run("decoder").check_save(folder)

        if checklist.run("save", check_save, _SHARED_FOLDER):
            checklist.run("restore", lambda: tiny_run("decoder").check_restore(folder, hosts), _SHARED_FOLDER)
