"""The settings under `launch`, which only `submit` and `plan` read."""

import re
from typing import Annotated, Literal

from pydantic import field_validator

from blankverse.configs.effects import used_by
from blankverse.configs.settings import Count, CountOrZero, Settings, must_match

_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SECRET = re.compile(r"(^|_)(TOKEN|PASS|KEY)(_|$)|APIKEY|PASSW|SECRET", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"://[^/\s]*:[^/\s]*@")

Scheduler = Literal["local", "slurm", "gke", "tpu-vm"]

ResourceName = Annotated[str, must_match(r"[A-Za-z0-9][A-Za-z0-9_.:@/-]*", "Use letters, digits and _.:@/-")]
"""The name of a cloud resource. None of these characters is special to a shell or an argument parser."""

_SUBMIT, _CLOUD = used_by("local", "slurm", "gke", "tpu-vm"), used_by("gke", "tpu-vm")
_SLURM, _GKE, _TPU_VM = used_by("slurm"), used_by("gke"), used_by("tpu-vm")


class LaunchConfig(Settings):
    target: str | None = None
    """The hardware: a TPU slice such as `v6e-256`, or a GPU type and count such as `h100-16`."""
    slices: Count = 1
    """Number of TPU slices, for multislice training."""
    gpus_per_host: Count | None = None
    """Number of GPUs per node. Unset: 8, or fewer if `submit` finds that Slurm's nodes have fewer."""
    restarts: Annotated[CountOrZero, _SUBMIT] = 3
    """Maximum number of restarts after consecutive failures with no new checkpoint between them."""
    notice_seconds: Annotated[Count, used_by("local", "slurm", "gke")] = 300
    """The grace period for saving, before Slurm's time limit or after Kubernetes asks a pod to stop."""
    env: dict[str, str] = {}  # noqa: RUF012
    """Environment variables for every host. They are written to files, so names that suggest secrets are refused."""
    secrets: Annotated[tuple[ResourceName, ...], _CLOUD] = ()
    """For `gke`: Secrets whose keys become variables. For `tpu-vm`: Secret Manager secrets named as their variables."""
    packages: Annotated[tuple[str, ...], _SUBMIT] = ()
    """Import names of your own packages to send to the hosts, in addition to the objective's."""
    sbatch: Annotated[
        tuple[Annotated[str, must_match("-.*", "Give an option, as in --partition=gpu")], ...], _SLURM
    ] = ()
    """For `slurm`: additional `sbatch` options, such as `[--partition=gpu, --time=24:00:00]`."""
    cpus_per_gpu: Annotated[CountOrZero | None, _SLURM] = None
    """For `slurm`: CPUs per GPU when using part of a node.

    Unset: 8, or the node's CPUs per GPU if that is fewer. 0: the site's default.
    """
    memory_gib_per_gpu: Annotated[CountOrZero | None, _SLURM] = None
    """For `slurm`: host memory per GPU, in GiB.

    Unset: all of a whole node's memory, or else the GPU's own size, up to the node's memory per GPU. 0: the site's
    default.
    """
    image: Annotated[ResourceName | None, _GKE] = None
    """For `gke`: a repository to build and push to, or an existing image with a tag or a digest."""
    namespace: Annotated[ResourceName, _GKE] = "default"
    """For `gke`: the Kubernetes namespace."""
    node_selector: Annotated[dict[str, str], _GKE] = {}  # noqa: RUF012
    """For `gke`: additional labels that the nodes must have, such as a reservation's name."""
    gpu_networks: Annotated[tuple[ResourceName, ...] | None, _GKE] = None
    """For `gke`: the GPUDirect Networks, in NIC order. Unset: detected in the cluster. `[]`: no GPUDirect."""
    gpudirect_image: Annotated[ResourceName | None, _GKE] = None
    """For `gke`: the image of the TCPX or TCPXO sidecar. Unset: Google's."""
    service_account: Annotated[ResourceName | None, _CLOUD] = None
    """The Kubernetes (`gke`) or Google (`tpu-vm`) service account. It needs access to the buckets."""
    project: Annotated[ResourceName | None, _TPU_VM] = None
    """For `tpu-vm`: the Google Cloud project. Unset: gcloud's default."""
    zone: Annotated[ResourceName | None, _TPU_VM] = None
    """For `tpu-vm`: the zone."""
    network: Annotated[ResourceName | None, _TPU_VM] = None
    """For `tpu-vm`: the VPC network. Unset: the one named `default`."""
    subnetwork: Annotated[ResourceName | None, _TPU_VM] = None
    """For `tpu-vm`: a subnetwork's name, or its full path in a Shared VPC."""
    internal_ips: Annotated[bool, _TPU_VM] = False
    """For `tpu-vm`: give the hosts no external IP addresses. They then need Cloud NAT to install packages."""
    capacity: Annotated[Literal["on-demand", "spot", "reserved"], _CLOUD] = "on-demand"
    """For `tpu-vm` and `gke`: the provisioning model. On `gke`, `reserved` needs a reservation in `node_selector`."""

    @field_validator("env")
    @classmethod
    def _check_env(cls, variables: dict[str, str]) -> dict[str, str]:
        for name in variables:
            if not _VARIABLE.fullmatch(name):
                raise ValueError(f"launch.env has {name!r}, which is not a variable's name")
            if _SECRET.search(name) or _URL_CREDENTIALS.search(variables[name]):
                raise ValueError(
                    f"launch.env.{name} looks like a secret, and would be written to files. "
                    "Local and Slurm jobs inherit your variables; for the others, use launch.secrets"
                )
        return variables
