"""The settings under `launch`, which only `submit` and `plan` read."""

import re
from typing import Annotated, Literal

from pydantic import field_validator

from blankverse.configs.effects import used_by
from blankverse.configs.settings import Count, CountOrZero, Settings, must_match

_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SECRET = re.compile(r"(^|_)(TOKEN|PASS|KEY)(_|$)|APIKEY|PASSW|SECRET", re.IGNORECASE)
_LOGIN_IN_A_URL = re.compile(r"://[^/\s]*:[^/\s]*@")

Scheduler = Literal["local", "slurm", "gke", "tpu-vm"]

Name = Annotated[str, must_match(r"[A-Za-z0-9][A-Za-z0-9_.:@/-]*", "Use letters, digits and _.:@/-")]
"""Of something in a cloud. None of these characters means anything to a shell or a command's parser."""

_SUBMIT, _CLOUD = used_by("local", "slurm", "gke", "tpu-vm"), used_by("gke", "tpu-vm")
_SLURM, _GKE, _TPU_VM = used_by("slurm"), used_by("gke"), used_by("tpu-vm")


class LaunchConfig(Settings):
    target: str | None = None
    """The hardware: a TPU slice such as `v6e-256`, or a kind of GPU and their number, such as `h100-16`."""
    slices: Count = 1
    """How many such TPU slices."""
    gpus_per_host: Count | None = None
    """How many GPUs a node has. Unset: 8, or fewer if `submit` finds that Slurm's nodes have fewer."""
    restarts: Annotated[CountOrZero, _SUBMIT] = 3
    """How many faults in a row, with no new checkpoint between them, are followed by a restart."""
    notice_seconds: Annotated[Count, used_by("local", "slurm", "gke")] = 300
    """The time to save before Slurm's limit, or after Kubernetes has asked a pod to stop."""
    env: dict[str, str] = {}  # noqa: RUF012
    """Variables for every host. They are written to files, so a name that suggests a secret is refused."""
    secrets: Annotated[tuple[Name, ...], _CLOUD] = ()
    """For `gke`, Secrets whose keys become variables. For `tpu-vm`, Secret Manager secrets named as their variables."""
    packages: Annotated[tuple[str, ...], _SUBMIT] = ()
    """Import names of your own packages to send to the hosts, besides the objective's."""
    sbatch: Annotated[
        tuple[Annotated[str, must_match("-.*", "Give an option, as in --partition=gpu")], ...], _SLURM
    ] = ()
    """More options for `slurm`, such as `[--partition=gpu, --time=24:00:00]`."""
    cpus_per_gpu: Annotated[CountOrZero | None, _SLURM] = None
    """For `slurm`, on part of a node. Unset: 8, or a GPU's share of the node if that is less. 0: the site's default."""
    memory_gib_per_gpu: Annotated[CountOrZero | None, _SLURM] = None
    """For `slurm`. Unset: all of a whole node, or else the GPU's own size, up to its share. 0: the site's default."""
    image: Annotated[Name | None, _GKE] = None
    """For `gke`: a repository to build and push to; or, with a tag or a digest, an image to use as it is."""
    namespace: Annotated[Name, _GKE] = "default"
    """For `gke`."""
    node_selector: Annotated[dict[str, str], _GKE] = {}  # noqa: RUF012
    """For `gke`: more labels that the nodes must have, such as a reservation's name."""
    gpu_networks: Annotated[tuple[Name, ...] | None, _GKE] = None
    """For `gke`: the Networks for GPUDirect, in the NICs' order. Unset: found in the cluster. `[]`: no GPUDirect."""
    gpudirect_image: Annotated[Name | None, _GKE] = None
    """For `gke`: the image of the TCPX or TCPXO sidecar. Unset: Google's."""
    service_account: Annotated[Name | None, _CLOUD] = None
    """For `gke`, a Kubernetes one, and for `tpu-vm`, a Google one. It must reach the buckets."""
    project: Annotated[Name | None, _TPU_VM] = None
    """For `tpu-vm`. Unset: gcloud's."""
    zone: Annotated[Name | None, _TPU_VM] = None
    """For `tpu-vm`."""
    network: Annotated[Name | None, _TPU_VM] = None
    """For `tpu-vm`: the VPC network. Unset: the one named `default`."""
    subnetwork: Annotated[Name | None, _TPU_VM] = None
    """For `tpu-vm`: a subnetwork's name, or its full path in a Shared VPC."""
    internal_ips: Annotated[bool, _TPU_VM] = False
    """For `tpu-vm`: give the hosts no external addresses. They then need Cloud NAT to install their packages."""
    capacity: Annotated[Literal["on-demand", "spot", "reserved"], _CLOUD] = "on-demand"
    """For `tpu-vm` and `gke`, where `reserved` needs the reservation's name in `node_selector`."""

    @field_validator("env")
    @classmethod
    def _holds_no_secret(cls, variables: dict[str, str]) -> dict[str, str]:
        for name in variables:
            if not _VARIABLE.fullmatch(name):
                raise ValueError(f"launch.env has {name!r}, which is not a variable's name")
            if _SECRET.search(name) or _LOGIN_IN_A_URL.search(variables[name]):
                raise ValueError(
                    f"launch.env.{name} looks like a secret, and would be written to files. "
                    "Local and Slurm jobs inherit your variables; for the others, use launch.secrets"
                )
        return variables
