"""The 8-bit formats of `train.quantization`, and the hardware that has units for them."""

from typing import TYPE_CHECKING, Literal

from blankverse.errors import UserError

if TYPE_CHECKING:
    from blankverse.configs.schema import TrainConfig

Quantization = Literal["none", "fp8", "int8"]

FIRST_FP8_GPU = 89
"""A compute capability."""
_TPUS_WITHOUT_INT8 = ("TPU v2", "TPU v3", "TPU v4")


def native_quantization(device_kind: str, compute_capability: int) -> Quantization:
    """Return the format in which a device multiplies faster than in bfloat16, if there is one."""
    if device_kind.startswith("TPU"):
        return "none" if device_kind.startswith(_TPUS_WITHOUT_INT8) else "int8"
    return "fp8" if compute_capability >= FIRST_FP8_GPU else "none"


def check_quantization(train: "TrainConfig", device_kind: str, compute_capability: int) -> None:
    """Refuse a format that a device has no units for, since XLA would widen it and run slower than without it."""
    own = native_quantization(device_kind, compute_capability)
    if train.quantization not in ("none", own) and not train.emulate_quantization:
        needs = "an NVIDIA GPU from Ada or Hopper on" if train.quantization == "fp8" else "a TPU from v5e on"
        raise UserError(
            f"train.quantization={train.quantization} needs {needs}, and the device is {device_kind}. "
            f"Set train.quantization={own}, or train.emulate_quantization=true to study its rounding."
        )
