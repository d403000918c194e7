"""Compile training steps for an H100, without a GPU, and compute a lower bound on their non-attention time.

    python benchmarks/lower_bound.py [MODEL ...] [--set KEY=VALUE ...] [--top N]
    python benchmarks/lower_bound.py --hlo FILE [--top N]

It needs blankverse[cuda]. Each kernel of the compiled program costs the larger of its memory time and its matmul time.
This is a model, not a measurement: it ignores launch overhead, the L2 cache and the attention kernels.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# An H100's achieved rates on a large copy and on a large bfloat16 matmul.
BYTES_PER_SECOND, FLOPS_PER_SECOND = 3.0e12, 798e12
# A few layers and a small vocabulary, so that the blocks decide the time as they do in the whole model.
OLMOE_LAYERS = "olmoe-1b-7b model.layers=4 data.vocab_size=1024 train.batch_size=8"
LLAMA_LAYERS = "llama3-8b model.layers=2 data.vocab_size=1024 train.batch_size=2"
TWINS = {
    "MoE-layers": f"{OLMOE_LAYERS} model.experts=32 model.experts_per_token=4",
    "Dense-twin": f"{OLMOE_LAYERS} model.experts=null model.ffn_width=4096",
    "Llama-8B-layers": LLAMA_LAYERS,
    "Llama-8B-layers-FP8": f"{LLAMA_LAYERS} train.quantization=fp8",
}
"""Pairs that are compared with each other."""
MODELS = {
    "ModernBERT-base": "modernbert-base phases=[] train.steps=1000 train.ramp_from=null optimizer.name=adamw "
    "optimizer.clip_norm=1 model.min_vocab_size=50368 train.batch_size=32",
    "BERT-base": "bert-base model.min_vocab_size=30522 train.batch_size=64",
    "T5-base": "t5-base model.min_vocab_size=32128 train.batch_size=48 optimizer.name=adamw",
    "Llama-1B": "llama3-8b model.width=2048 model.layers=16 model.ffn_width=8192 model.tied_head=true "
    "model.min_vocab_size=128256 data.seq_len=2048 train.batch_size=8",
} | TWINS

_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"\s*(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$")
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


class Instruction(NamedTuple):
    name: str
    is_root: bool
    type: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def shape(self) -> list[int]:
        """The shape of the instruction's first result."""
        return [int(size) for size in _ARRAY.findall(self.type)[0][1].split(",") if size]

    @property
    def bytes(self) -> float:
        results = re.sub(r", s8\[\d+\]\{0\}\)$", ")", self.type)  # Exclude a library call's scratch space.
        arrays = _ARRAY.findall(results)
        return sum(math.prod(int(n) for n in dims.split(",") if n) * int(bits or 8) / 8 for bits, dims in arrays)


Computation = dict[str, Instruction]


class Kernel(NamedTuple):
    kind: str
    """One of `matmul`, `attention` and `other`."""
    label: str
    calls: int
    bytes: float
    flops: float = 0.0
    """An FP8 matmul's count half, since those run at twice the rate."""

    @property
    def milliseconds(self) -> float:
        return 1000 * self.calls * max(self.bytes / BYTES_PER_SECOND, self.flops / FLOPS_PER_SECOND)


def parse(program: str) -> dict[str, Computation]:
    computations: dict[str, Computation] = {}
    for line in program.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = computations["ENTRY" if header[1] else header[2]] = {}
        elif found := _INSTRUCTION.match(line):
            root, name, result, opcode, operands, attributes = found.groups("")
            current[name] = Instruction(
                name, bool(root), result, opcode, re.findall(r"%([\w.-]+)", operands), attributes
            )
    return computations


def fusion_bytes(body: Computation) -> float:
    """Count the bytes that a fusion reads and writes. Slices and in-place updates count only the part they touch."""

    def share_read(value: Instruction) -> float:
        if value.is_root:
            return 1
        share = 0.0
        for user in (one for one in body.values() if value.name in one.operands):
            is_source = user.operands[0] == value.name
            if is_source and user.opcode in ("slice", "dynamic-slice", "gather"):
                share += math.prod(user.shape) / math.prod(value.shape)
            elif not (is_source and user.opcode in ("dynamic-update-slice", "scatter")):
                share += share_read(user) if user.opcode in ("bitcast", "convert") else 1
        return min(1, share)

    def written(value: Instruction) -> float:
        if value.opcode in ("tuple", "bitcast"):
            return sum(written(body[name]) for name in value.operands)
        update = {"dynamic-update-slice": 1, "scatter": 2}.get(value.opcode)
        return value.bytes if update is None else body[value.operands[update]].bytes

    read = sum(one.bytes * share_read(one) for one in body.values() if one.opcode == "parameter")
    return read + sum(written(one) for one in body.values() if one.is_root)


def matmul_flops(instruction: Instruction, computation: Computation) -> float:
    operands = [computation[name] for name in instruction.operands]
    flops = grouped_flops(instruction, operands) or dense_flops(instruction, computation)
    return flops / 2 if flops and operands[0].type.startswith("f8") else flops


def grouped_flops(instruction: Instruction, operands: list[Instruction]) -> float:
    """Count every row of a grouped matmul's buffer, with its padding. Attention's kernels have more operands."""
    if "triton_kernel" not in instruction.attributes or len(operands) != 3:
        return 0
    return 2 * math.prod(operands[0].shape) * instruction.shape[-1]


def dense_flops(instruction: Instruction, computation: Computation) -> float:
    if instruction.opcode != "dot" and "__cublas" not in instruction.attributes:
        return 0
    contracted = re.findall(r'lhs_contracting_dim\w*"?[:=][\[{]([^\]}]*)', instruction.attributes)[0]
    left = computation[instruction.operands[0]].shape
    return 2 * math.prod(instruction.shape) * math.prod(left[int(axis)] for axis in re.findall(r"\d+", contracted))


def kernels(computations: dict[str, Computation], name: str = "ENTRY", calls: int = 1) -> Iterator[Kernel]:
    computation = computations[name]
    for one in computation.values():
        if one.opcode in _NO_KERNEL or one.opcode.endswith("-done"):
            continue
        source = "".join(re.findall(r'op_name="([^"]*)"', one.attributes)[:1]).rpartition("/")[2] or one.opcode
        label = " ".join([source, *(array[0] for array in _ARRAY.finditer(one.type))])
        inner = "".join(re.findall(r"(?:calls|body|to_apply)=%([\w.-]+)", one.attributes)[:1])
        if one.opcode in ("while", "call", "async-start"):
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', one.attributes)
            yield from kernels(computations, inner, calls * int(trips[1] if trips else 1))
        elif one.opcode in ("fusion", "fusion-start"):
            body = computations[inner]
            flops = sum(matmul_flops(part, body) for part in body.values())
            yield Kernel("matmul" if flops else "other", label, calls, fusion_bytes(body), flops)
        else:
            flops, is_attention = matmul_flops(one, computation), re.search("__cudnn|triton_kernel", one.attributes)
            moved = one.bytes + sum(computation[operand].bytes for operand in one.operands)
            yield Kernel("matmul" if flops else "attention" if is_attention else "other", label, calls, moved, flops)


def summarize(program: str, top: int = 0) -> str:
    """Return a table row, followed by the `top` slowest kinds of non-matmul kernel."""
    found = list(kernels(parse(program)))
    matmuls, others = (sum(one.milliseconds for one in found if one.kind == kind) for kind in ("matmul", "other"))
    slowest = Counter[str]()
    for one in found:
        if one.kind == "other":
            slowest[one.label] += one.milliseconds  # type: ignore[assignment]
    row = f"{matmuls:.1f} | {others:.1f} | {matmuls + others:.1f} | {sum(one.calls for one in found):,} |"
    return "\n".join([row, *(f"{took:8.2f} ms  {label[:100]}" for label, took in slowest.most_common(top))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--set", nargs="*", default=[], dest="overrides", metavar="KEY=VALUE")
    parser.add_argument("--hlo", type=Path, help="a program that `blankverse plan --hlo` saved")
    parser.add_argument("--top", type=int, default=0, help="also list this many of the slowest other kernels")
    arguments = parser.parse_args()
    columns = "Matmuls, ms | Other kernels, ms | Bound, ms | Kernels |"
    if arguments.hlo is not None:
        print(f"| {columns}\n| {summarize(arguments.hlo.read_text(), arguments.top)}")
        return
    print(f"| Model | GiB | Useful, ms | {columns}\n{'|---' * 7}|")
    for name in arguments.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            path, settings = Path(folder) / "step.hlo", [*MODELS[name].split(), *arguments.overrides]
            command = [
                sys.executable,
                "-m",
                "blankverse",
                "plan",
                *settings,
                "--target=h100-1",
                f"--hlo={path}",
                "--json",
            ]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode:
                sys.exit(result.stderr)
            plan, cells = json.loads(result.stdout), summarize(path.read_text(), arguments.top)
        useful = 1000 * plan["flops_per_step"] / FLOPS_PER_SECOND
        print(f"| {name} | {plan['peak_bytes'] / 2**30:.1f} | {useful:.1f} | {cells}", flush=True)


if __name__ == "__main__":
    main()
