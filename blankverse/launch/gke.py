"""The `gke` backend: a JobSet with a Job for each TPU slice, or one for all the GPU hosts."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from blankverse.configs.loader import read_yaml
from blankverse.errors import UserError
from blankverse.launch import cloud, code, gpudirect, pod
from blankverse.launch.job import (
    Job,
    JobFolder,
    JobRecord,
    JobState,
    SchedulerBackend,
    Submission,
    run_command,
    run_for_json,
)
from blankverse.launch.restarts import MAX_UNDECIDED
from blankverse.launch.targets import Target

_GROUP, _CONTAINER = "hosts", "trainer"
_PORT = 8476
_TPU_PORTS = (8471, 8080, 8431)  # Within a slice, between slices, and for metrics.
_POD_INDEX = "batch.kubernetes.io/job-completion-index"
_RESERVATION = "cloud.google.com/reservation-name"
_SPOT = {"key": "cloud.google.com/gke-spot", "operator": "Equal", "value": "true", "effect": "NoSchedule"}
_ONE_SLICE_PER_POOL = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
_NOT_FOUND = r"\(NotFound\)"


class _Dumper(yaml.SafeDumper):
    """Quotes every string except plain words. Unlike PyYAML, Kubernetes reads 1e-3 as a number and y as true."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_plain = re.fullmatch(r"[A-Za-z][\w./-]+", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


class Gke(SchedulerBackend):
    def describe(self, job: Job) -> Submission:
        target, staging, launch = cloud.require_target(job, "gke"), cloud.staging_folder(job), job.config.launch
        if (image := launch.image) is None:
            raise UserError("--on gke needs launch.image: a repository that the image can be pushed to.")
        if launch.capacity == "reserved" and _RESERVATION not in launch.node_selector:
            raise UserError(f"GKE finds a reservation by its name. Add {_RESERVATION} to launch.node_selector.")
        if target.hosts == target.slices > 1:
            raise UserError(
                f"GKE joins only slices that have several hosts. Use a single larger slice instead of {target}."
            )
        files: dict[Path, str | bytes] = {}
        commands: list[list[str]] = []
        if not {":", "@"} & set(image.rpartition("/")[2]):  # An image with a tag or a digest is used as it is.
            image, files, commands = _describe_build(job, target, image, staging)
        files[staging / "jobset.yaml"] = yaml.dump(build_jobset(job, target, image), Dumper=_Dumper, sort_keys=False)
        return Submission(files, [*commands, ["kubectl", "create", f"--filename={staging / 'jobset.yaml'}"]])

    def fit_to_cluster(self, job: Job) -> list[str]:
        fabric = gpudirect.choose_fabric(cloud.require_target(job, "gke"), job.config.launch)
        return [] if fabric is None else gpudirect.fit_to_cluster(fabric, job.config.launch)

    def locate(self, job: Job) -> list[str]:
        context = run_command("kubectl", "config", "current-context").strip()
        return [f"--context={context}", f"--namespace={job.config.launch.namespace}"]

    def get_state(self, record: JobRecord, folder: JobFolder) -> JobState | None:
        found = run_for_json("kubectl", *record.place, "get", "jobset", record.id, "--output=json", unless=_NOT_FOUND)
        if found is None:
            return None
        status = found.get("status", {})
        conditions = {entry["type"]: entry for entry in status.get("conditions", []) if entry["status"] == "True"}
        for condition, name in (("Completed", "finished"), ("Failed", "failed")):
            if condition in conditions:
                return JobState(name, conditions[condition].get("message", ""))
        is_ready = any(group.get("ready") for group in status.get("replicatedJobsStatus", []))
        detail = f"JobSet {record.id}, {status.get('restarts', 0)} restart(s)"
        return JobState("running" if is_ready else "pending", detail)

    def cancel(self, record: JobRecord, folder: JobFolder) -> None:
        run_command(
            "kubectl", *record.place, "delete", "jobset", record.id, "--ignore-not-found", "--cascade=foreground"
        )

    clear = cancel

    def read_logs(self, record: JobRecord, folder: JobFolder, host: int | None) -> str:
        """Read the logs of the current pods. Hosts are numbered slice by slice."""
        labels = [f"jobset.sigs.k8s.io/jobset-name={record.id}"]
        if host is not None:
            slices = int(read_yaml(folder.config)["launch"]["slices"])
            job_index, pod_index = divmod(host, record.hosts // slices)
            labels += [f"jobset.sigs.k8s.io/job-index={job_index}", f"{_POD_INDEX}={pod_index}"]
        options = [f"--selector={','.join(labels)}", f"--container={_CONTAINER}", "--tail=-1", "--ignore-errors"]
        return run_command("kubectl", *record.place, "logs", *options, unless="waiting to start")


def _describe_build(
    job: Job, target: Target, repository: str, staging: Path
) -> tuple[str, dict[Path, str | bytes], list[list[str]]]:
    """Return the image, tagged with a hash of its inputs, and the files and commands that build and push it."""
    texts = {
        "Dockerfile": Path(__file__).with_name("Dockerfile").read_text("utf-8"),
        "requirements.txt": code.pin_requirements(job.config, target.is_tpu),
    }
    arguments = [f"--build-arg=PYTHON={code.python_version()}"]
    if (fabric := gpudirect.choose_fabric(target, job.config.launch)) is not None:
        arguments.append(f"--build-arg=PACKAGES={' '.join(fabric.debian_packages)}")
    wheels = code.build_wheels(job.config)
    tag = code.hash_contents(*wheels.values(), *texts.values(), " ".join(arguments))
    image, context = f"{repository}:{tag}", staging / tag
    files = {context / name: content for name, content in (texts | wheels).items()}
    build = ["docker", "build", "--platform=linux/amd64", *arguments, f"--tag={image}", str(context)]
    return image, files, [build, ["docker", "push", image]]


def build_jobset(job: Job, target: Target, image: str) -> dict[str, Any]:
    launch, hosts = job.config.launch, target.hosts // target.slices

    def on_statuses(statuses: Sequence[int]) -> dict[str, Any]:
        codes = {"containerName": _CONTAINER, "operator": "In", "values": sorted(map(int, statuses))}
        return {"action": "FailJob", "onExitCodes": codes}

    def on_rule(name: str, action: str, indices: str) -> dict[str, Any]:
        """Match a Job's failure by the index of the pod failure rule that its message names."""
        matching = {"onJobFailureReasons": ["PodFailurePolicy"], "onJobFailureMessagePatterns": [f"at index {indices}"]}
        return {"name": name, "action": action, **matching}

    template = {"spec": _build_pod(job, target, image)}
    if (fabric := gpudirect.choose_fabric(target, launch)) is not None:
        gpudirect.add_to_pod(template, fabric, launch)
    evicted = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    one_slice = {
        "parallelism": hosts,
        "completions": hosts,
        "completionMode": "Indexed",
        "backoffLimit": 0,  # The hosts restart together or not at all.
        "podFailurePolicy": {"rules": [on_statuses(pod.STOP_STATUSES), on_statuses(pod.RESTART_STATUSES), evicted]},
        "template": template,
    }
    rules = [on_rule("stop", "FailJobSet", "0"), on_rule("restart", "RestartJobSetAndIgnoreMaxRestarts", "[12]")]
    # The pods apply launch.restarts. This limit counts only the failures on which they could not reach a decision.
    max_restarts = max(launch.restarts, MAX_UNDECIDED) if launch.restarts else 0
    annotations = {"annotations": _ONE_SLICE_PER_POOL} if target.is_tpu and hosts > 1 else {}
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": job.folder.name, "namespace": launch.namespace, **annotations},
        "spec": {
            "failurePolicy": {"maxRestarts": max_restarts, "rules": rules},
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "replicatedJobs": [{"name": _GROUP, "replicas": target.slices, "template": {"spec": one_slice}}],
        },
    }


def _build_pod(job: Job, target: Target, image: str) -> dict[str, Any]:
    launch, name = job.config.launch, job.folder.name
    arguments = ["-m", pod.__name__, "train", _escape(str(job.folder.config))]
    environment = job.environment() | {pod.RUN_DIR: str(job.folder.run), pod.RESTARTS: str(launch.restarts)}
    variables: list[dict[str, Any]] = [{"name": key, "value": _escape(value)} for key, value in environment.items()]
    if target.is_tpu:
        # GKE tells each pod its place in the slices, where JAX finds it.
        resource = "google.com/tpu"
        labels = {"gke-tpu-accelerator": target.chip.gke_label, "gke-tpu-topology": target.shape}
    else:
        resource, labels = "nvidia.com/gpu", {"gke-accelerator": target.chip.gke_label}
        arguments += [f"cluster.coordinator={name}-{_GROUP}-0-0.{name}:{_PORT}", f"cluster.hosts={target.hosts}"]
        arguments += ["cluster.host=$(HOST)"]
        index = {"fieldRef": {"fieldPath": f"metadata.annotations['{_POD_INDEX}']"}}
        variables.append({"name": "HOST", "valueFrom": index})
    if launch.capacity == "spot":
        labels["gke-spot"] = "true"
    container = {
        "name": _CONTAINER,
        "image": image,
        "command": ["python", *arguments],
        "env": variables,
        "envFrom": [{"secretRef": {"name": secret}} for secret in launch.secrets],
        "ports": [{"containerPort": port} for port in (_TPU_PORTS if target.is_tpu else (_PORT,))],
        "resources": {"limits": {resource: target.devices_per_host}},
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}],
    }
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": launch.notice_seconds,
        **({"serviceAccountName": launch.service_account} if launch.service_account else {}),
        "nodeSelector": {f"cloud.google.com/{key}": value for key, value in labels.items()} | launch.node_selector,
        "tolerations": [_SPOT] if launch.capacity == "spot" else [],
        "containers": [container],
        "volumes": [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}],
    }


def _escape(text: str) -> str:
    """Escape `$`, since Kubernetes expands $(NAME) in commands and environment variables."""
    return text.replace("$", "$$")
