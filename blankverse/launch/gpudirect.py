"""GPUDirect between the GPU nodes of a GKE cluster: what each machine type needs in a pod, and what a cluster offers.

The images, mounts and NCCL settings are those of Google's samples in GoogleCloudPlatform/container-engine-accelerators.
"""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from blankverse.configs.launch import LaunchConfig
from blankverse.errors import UserError
from blankverse.launch import pod
from blankverse.launch.job import run_for_json
from blankverse.launch.targets import Target

logger = logging.getLogger(__name__)

_GPUS = 8
_LIBRARIES = "/usr/local/nvidia/lib64"
_REGISTRY = "us-docker.pkg.dev/gce-ai-infra"
_UNLISTABLE = r"Forbidden|doesn't have a resource type"


@dataclass(frozen=True)
class Daemon:
    """The sidecar that manages the GPUs' receive buffers."""

    name: str
    image: str
    command: tuple[str, ...]
    capabilities: tuple[str, ...]
    devices: tuple[str, ...] = ()
    """The device files that it needs besides the GPUs."""
    socket_folder: str | None = None
    health_file: str | None = None
    """The file that it writes once it is ready."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """The tag of its image for each release of the plugin, where the two must match."""


@dataclass(frozen=True)
class Fabric:
    """One kind of GPUDirect."""

    name: str
    installer: str
    """The DaemonSet that puts the NCCL plugin on each node."""
    networks: tuple[str, ...]
    """The names that Google's guide gives to the GPU networks."""
    environment: Mapping[str, str]
    first_interface: int = 1
    host_folders: Mapping[str, str] = field(default_factory=dict)
    """The node's folders that the trainer mounts, keyed by mount path."""
    capabilities: tuple[str, ...] = ()
    daemon: Daemon | None = None
    debian_packages: tuple[str, ...] = ()


_TCPX = Fabric(
    name="GPUDirect-TCPX",
    installer="nccl-tcpx-installer",
    networks=tuple(f"vpc{number}" for number in range(1, 5)),
    # This plugin ships no script that sets these.
    environment={
        "NCCL_ALGO": "Ring",
        "NCCL_PROTO": "Simple",
        "NCCL_BUFFSIZE": "4194304",
        "NCCL_CROSS_NIC": "0",
        "NCCL_DYNAMIC_CHUNK_SIZE": "524288",
        "NCCL_MAX_NCHANNELS": "8",
        "NCCL_MIN_NCHANNELS": "8",
        "NCCL_NET_GDR_LEVEL": "PIX",
        "NCCL_NSOCKS_PERTHREAD": "4",
        "NCCL_P2P_NET_CHUNKSIZE": "524288",
        "NCCL_P2P_NVL_CHUNKSIZE": "1048576",
        "NCCL_P2P_PCI_CHUNKSIZE": "524288",
        "NCCL_P2P_PXN_LEVEL": "0",
        "NCCL_SOCKET_IFNAME": "eth0",
        "NCCL_SOCKET_NTHREADS": "1",
        "NCCL_GPUDIRECTTCPX_CTRL_DEV": "eth0",
        "NCCL_GPUDIRECTTCPX_FORCE_ACK": "0",
        "NCCL_GPUDIRECTTCPX_PROGRAM_FLOW_STEERING_WAIT_MICROS": "500000",
        "NCCL_GPUDIRECTTCPX_RX_BINDINGS": "eth1:22-35,124-139;eth2:22-35,124-139;eth3:74-87,178-191;eth4:74-87,178-191",
        "NCCL_GPUDIRECTTCPX_TX_BINDINGS": "eth1:8-21,112-125;eth2:8-21,112-125;eth3:60-73,164-177;eth4:60-73,164-177",
        "NCCL_GPUDIRECTTCPX_SOCKET_IFNAME": "eth1,eth2,eth3,eth4",
        "NCCL_GPUDIRECTTCPX_TX_COMPLETION_NANOSLEEP": "1000",
        "NCCL_GPUDIRECTTCPX_UNIX_CLIENT_PREFIX": "/run/tcpx",
    },
    capabilities=("IPC_LOCK",),
    daemon=Daemon(
        name="tcpx-daemon",
        image=f"{_REGISTRY}/gpudirect-tcpx/tcpgpudmarxd-dev:v2.0.12",
        command=(
            "/tcpgpudmarxd/build/app/tcpgpudmarxd",
            *("--gpu_nic_preset", "a3vm", "--gpu_shmem_type", "fd", "--uds_path", "/run/tcpx"),
            *("--setup_param", r"\"--verbose 128 2 0 \""),
        ),
        capabilities=("NET_ADMIN",),
        socket_folder="/run/tcpx",
    ),
)
_TCPXO = Fabric(
    name="GPUDirect-TCPXO",
    installer="nccl-tcpxo-installer",
    networks=tuple(f"vpc{number}" for number in range(1, 9)),
    environment={
        pod.NCCL_PROFILE: f"{_LIBRARIES}/nccl-env-profile.sh",
        "NCCL_LIB_DIR": _LIBRARIES,
        "NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY": "/dev/aperture_devices",
    },
    host_folders={"/dev/aperture_devices": "/dev/aperture_devices"},
    daemon=Daemon(
        name="tcpxo-daemon",
        image=f"{_REGISTRY}/gpudirect-tcpxo/tcpgpudmarxd-dev:v1.0.21",
        # The image's script is not executable.
        command=(
            "/bin/sh",
            "-c",
            'chmod +x "$0" && exec "$0" --num_hops=2 --num_nics=8',
            "/fts/entrypoint_rxdm_container.sh",
        ),
        capabilities=("NET_ADMIN", "NET_BIND_SERVICE"),
        devices=("/dev/dmabuf_import_helper",),
        health_file="/run/health-check",
        tags={f"v1.0.{plugin}": f"v1.0.{plugin + 6}" for plugin in (12, 14, 15, 16, 17)},
    ),
)
_RDMA = Fabric(
    name="GPUDirect RDMA",
    installer="nccl-rdma-installer",
    networks=tuple(f"rdma-{number}" for number in range(8)),
    environment={pod.NCCL_PROFILE: "/usr/local/gib/scripts/set_nccl_env.sh"},
    first_interface=2,
    host_folders={"/usr/local/gib": "/home/kubernetes/bin/gib"},
    debian_packages=("libibverbs1", "ibverbs-providers"),
)
_FABRICS = {
    "nvidia-h100-80gb": _TCPX,  # A3 High
    "nvidia-h100-mega-80gb": _TCPXO,  # A3 Mega
    "nvidia-h200-141gb": _RDMA,  # A3 Ultra
    "nvidia-b200": _RDMA,  # A4
}


def choose_fabric(target: Target, launch: LaunchConfig) -> Fabric | None:
    """Return the GPUDirect variant for the job's machine type, or None unless the job uses several whole nodes."""
    fabric = _FABRICS.get(launch.node_selector.get("cloud.google.com/gke-accelerator", target.chip.gke_label))
    if fabric is None or target.hosts == 1 or target.devices_per_host != _GPUS or launch.gpu_networks == ():
        return None
    if launch.gpu_networks is not None and len(launch.gpu_networks) != len(fabric.networks):
        raise UserError(
            f"{fabric.name} takes {len(fabric.networks)} networks, and launch.gpu_networks has "
            f"{len(launch.gpu_networks)}. Name one for each GPU NIC, or none to use the ordinary network."
        )
    return fabric


def add_to_pod(template: dict[str, Any], fabric: Fabric, launch: LaunchConfig) -> None:
    """Add the GPU networks, the plugin's mounts and settings, and any sidecar to a pod template."""
    spec, daemon = template["spec"], fabric.daemon
    (trainer,) = spec["containers"]

    def mount(container: dict[str, Any], path: str, source: dict[str, Any]) -> None:
        name = re.sub(r"[^a-z0-9]+", "-", path).strip("-")
        container.setdefault("volumeMounts", []).append({"name": name, "mountPath": path})
        if all(volume["name"] != name for volume in spec["volumes"]):
            spec["volumes"].append({"name": name, **source})

    networks = {0: "default"} | dict(enumerate(launch.gpu_networks or fabric.networks, fabric.first_interface))
    interfaces = [{"interfaceName": f"eth{number}", "network": network} for number, network in networks.items()]
    annotations = template.setdefault("metadata", {}).setdefault("annotations", {})
    annotations["networking.gke.io/default-interface"] = "eth0"
    annotations["networking.gke.io/interfaces"] = json.dumps(interfaces)

    libraries = {_LIBRARIES: "/home/kubernetes/bin/nvidia/lib64"}
    for path, host_path in (libraries | dict(fabric.host_folders)).items():
        mount(trainer, path, {"hostPath": {"path": host_path}})
    settings = {"LD_LIBRARY_PATH": _LIBRARIES, pod.NCCL_PLUGIN: f"{_LIBRARIES}/libnccl-net.so", **fabric.environment}
    taken = {variable["name"] for variable in trainer["env"]}
    trainer["env"] += [{"name": name, "value": value} for name, value in settings.items() if name not in taken]
    if fabric.capabilities:
        trainer["securityContext"] = {"capabilities": {"add": list(fabric.capabilities)}}
    if daemon is None:
        return

    sidecar = _build_sidecar(daemon, launch.gpudirect_image or daemon.image)
    spec["initContainers"] = [sidecar]
    for path, host_path in (libraries | {"/hostsysfs": "/sys", "/hostprocsysfs": "/proc/sys"}).items():
        mount(sidecar, path, {"hostPath": {"path": host_path}})
    if daemon.socket_folder is not None:
        for container in (sidecar, trainer):
            mount(container, daemon.socket_folder, {"emptyDir": {}})
    # The trainer has claimed the GPUs, so GKE's device injector hands them to the sidecar.
    devices = [*(f"/dev/nvidia{name}" for name in (*range(_GPUS), "ctl", "-uvm")), *daemon.devices]
    annotations[f"devices.gke.io/container.{daemon.name}"] = "".join(f"- path: {path}\n" for path in devices)


def _build_sidecar(daemon: Daemon, image: str) -> dict[str, Any]:
    container: dict[str, Any] = {
        "name": daemon.name,
        "image": image,
        "restartPolicy": "Always",  # A native sidecar outlives the last save but does not keep the Job open.
        "command": list(daemon.command),
        "env": [{"name": "LD_LIBRARY_PATH", "value": _LIBRARIES}],
        "securityContext": {"capabilities": {"add": list(daemon.capabilities)}},
    }
    if daemon.health_file is not None:
        container["env"].append({"name": "HEALTH_CHECK_LOG_FILE", "value": daemon.health_file})
        probe = {"command": ["cat", daemon.health_file]}
        container["startupProbe"] = {"exec": probe, "periodSeconds": 5, "failureThreshold": 24}
    return container


def fit_to_cluster(fabric: Fabric, launch: LaunchConfig) -> list[str]:
    """Query the cluster's GPU networks and plugin release, and return the overrides that match them."""
    daemon_sets = _list_resources("daemonsets", "--all-namespaces")
    installers = [item for item in daemon_sets or () if item["metadata"]["name"].startswith(fabric.installer)]
    settings = []
    if launch.gpu_networks is None:
        networks = _find_gpu_networks(fabric, _list_resources("networks.networking.gke.io") or ())
        # A user who may not list DaemonSets still gets GPUDirect, and each pod checks for the plugin.
        if networks is None or (daemon_sets is not None and not installers):
            missing = f"{len(fabric.networks)} GPU networks" if networks is None else f"DaemonSet {fabric.installer}"
            logger.warning(
                f"the cluster shows no {missing}, so the nodes will use the ordinary network, which is much slower "
                f"than {fabric.name}. Set the cluster up for it, or name its networks in launch.gpu_networks"
            )
            return ["launch.gpu_networks=[]"]
        if networks != fabric.networks:
            settings.append(f"launch.gpu_networks={json.dumps(networks)}")
    if fabric.daemon is not None and launch.gpudirect_image is None:
        releases = re.findall(r"nccl-plugin[\w-]*:(v[\d.]+)", json.dumps([item["spec"] for item in installers]))
        if len(set(releases)) == 1 and releases[0] in fabric.daemon.tags:
            repository = fabric.daemon.image.rpartition(":")[0]
            settings.append(f"launch.gpudirect_image={repository}:{fabric.daemon.tags[releases[0]]}")
    return settings


def _find_gpu_networks(fabric: Fabric, networks: Sequence[Mapping[str, Any]]) -> tuple[str, ...] | None:
    """Find the networks that Google's guide names, or else the only series as long, such as gpu-nic0 to gpu-nic7."""
    names = sorted(network["metadata"]["name"] for network in networks if network["spec"].get("type") == "Device")
    if set(fabric.networks) <= set(names):
        return fabric.networks
    series = defaultdict[str, list[str]](list)
    for name in names:
        series[re.sub(r"\d+(?=\D*$)", "", name)].append(name)
    matches = [group for group in series.values() if len(group) == len(fabric.networks)]
    return tuple(matches[0]) if len(matches) == 1 else None


def _list_resources(*resource: str) -> list[dict[str, Any]] | None:
    found = run_for_json("kubectl", "get", *resource, "--output=json", unless=_UNLISTABLE)
    return None if found is None else found["items"]
