"""The destinations of the logged metrics: `metrics.jsonl`, TensorBoard, and Weights & Biases."""

import hashlib
import importlib.util
import json
import math
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.schema import Config, LogConfig
from blankverse.errors import UserError
from blankverse.storage.files import is_remote, make_folder, resolve_path, write_file
from blankverse.trainer import background
from blankverse.trainer.background import BackgroundWriter, Sink

# In a bucket each write uploads the whole file, so writes are spaced out and event files are kept small.
_JSONL_UPLOAD_SECONDS, _EVENTS_UPLOAD_SECONDS = 60.0, 10.0
_EVENT_FILE_BYTES = 4 * 2**20
_FLUSH_SECONDS = 3.0  # It comes out of a preemption notice, which can be as short as 15 seconds.


class LogEntry(NamedTuple):
    """The metrics of one logged step, with `step` among them, and the Unix time at which they were logged."""

    metrics: dict[str, float]
    time: float

    @property
    def step(self) -> int:
        return int(self.metrics["step"])

    def finite(self) -> dict[str, float]:
        return {name: value for name, value in self.metrics.items() if math.isfinite(value)}


def check_loggers(config: LogConfig) -> None:
    if config.wandb is not None and "wandb" not in sys.modules and importlib.util.find_spec("wandb") is None:
        raise UserError("log.wandb needs the wandb package. Install it with `pip install wandb`.")


def optional_loggers(config: Config, folder: RunFolder, step: int) -> list[Sink[LogEntry]]:
    """Make the loggers that the config asks for, for a run that continues after `step`. This does no I/O."""
    loggers: list[Sink[LogEntry]] = []
    if config.log.tensorboard:
        loggers.append(TensorBoardLogger(folder.tensorboard, step))
    if config.log.wandb:
        loggers.append(WandbLogger(config, folder, config.log.wandb))
    return loggers


class MetricsLog:
    """Sends metrics to every logger in the background. Opening it drops the steps after `step`, which are run again.

    One that is not active, as on every host but the primary, only remembers the `latest` metrics.
    """

    def __init__(self, folder: RunFolder, step: int, config: Config, *, is_active: bool = True) -> None:
        kept = folder.read_metrics(step) if is_active else []
        self.latest: dict[str, float] = kept[-1] if kept else {}
        loggers = [JsonlLogger(folder.metrics, kept), *optional_loggers(config, folder, step)] if is_active else []
        self._writers = [BackgroundWriter[LogEntry](logger) for logger in loggers]

    def write(self, metrics: dict[str, float]) -> None:
        self.latest, entry = metrics, LogEntry(dict(metrics), time.time())
        for writer in self._writers:
            writer.put(entry)

    def flush(self) -> None:
        """Call this before a save, so that the saved step is in `metrics.jsonl` unless that is slow or failing."""
        for writer in reversed(self._writers):
            writer.flush(_FLUSH_SECONDS if writer is self._writers[0] else 0.0)

    def close(self) -> None:
        for writer in self._writers:
            writer.begin_closing()
        for writer in self._writers:
            writer.close()


class GrowingFile:
    """A file whose content is also held in memory, so that it can be written again after any failure."""

    def __init__(self, path: Path, content: bytes) -> None:
        self._path, self.content, self._can_append = path, bytearray(content), False

    def extend(self, data: bytes) -> None:
        self.content += data
        # A failed append may leave half of its data, so the write after it replaces the file.
        can_append, self._can_append = self._can_append, False
        if can_append:
            with self._path.open("ab") as file:
                file.write(data)
        else:
            make_folder(self._path.parent, "run.dir")
            write_file(self._path, bytes(self.content))
        self._can_append = not is_remote(self._path)


class JsonlLogger:
    """Writes one JSON object for each step. The first write replaces the file with the `earlier` steps."""

    def __init__(self, path: Path, earlier: Sequence[dict[str, float]]) -> None:
        self.name, self.interval = str(path), _JSONL_UPLOAD_SECONDS if is_remote(path) else 0.0
        self._file = GrowingFile(path, b"".join(map(_json_line, earlier)))

    def write(self, items: Sequence[LogEntry]) -> None:
        # JSON has no NaN or infinity, so those become null.
        self._file.extend(b"".join(_json_line(dict.fromkeys(entry.metrics) | entry.finite()) for entry in items))

    def close(self) -> None:
        pass


def _json_line(metrics: dict[str, Any]) -> bytes:
    return json.dumps(metrics).encode() + b"\n"


class TensorBoardLogger:
    """Writes event files, with tensorboardX only as the encoder.

    Its `SummaryWriter` is not safe here: a failed upload ends its thread, and its bounded queue then blocks the caller.
    """

    def __init__(self, folder: Path, step: int) -> None:
        # tensorboardX imports PyTorch if it can, for one type hint, which costs 200 MB and a second or two.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        try:
            from tensorboardX.proto.event_pb2 import SessionLog
        finally:
            if sys.modules["torch"] is None:
                del sys.modules["torch"]
        self.name, self.interval = str(folder), _EVENTS_UPLOAD_SECONDS if is_remote(folder) else 0.0
        self._folder = folder
        # This event makes TensorBoard hide what an earlier process logged from that step on.
        restart = _event(wall_time=time.time(), step=step + 1, session_log=SessionLog(status=SessionLog.START))
        self._file = self._new_file(step, restart)

    def write(self, items: Sequence[LogEntry]) -> None:
        from tensorboardX.summary import scalar

        events = (
            _event(wall_time=entry.time, step=entry.step, summary=scalar(name, value))
            for entry in items
            for name, value in entry.finite().items()
            if name != "step"
        )
        self._file.extend(b"".join(events))
        if items and len(self._file.content) >= _EVENT_FILE_BYTES:
            self._file = self._new_file(items[-1].step)

    def close(self) -> None:
        pass

    def _new_file(self, step: int, events: bytes = b"") -> GrowingFile:
        # TensorBoard reads the files in the order of their names.
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{step:010}"
        return GrowingFile(self._folder / name, _event(wall_time=time.time(), file_version="brain.Event:2") + events)


def _event(**fields: Any) -> bytes:
    """Encode an event as a TFRecord: its length and its data, each followed by a checksum."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    data = Event(**fields).SerializeToString()
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(data)), data))


class WandbLogger:
    """Logs to one Weights & Biases run for each run folder, so that a restarted job continues the same charts."""

    name, interval = "Weights & Biases", 0.0

    def __init__(self, config: Config, folder: RunFolder, project: str) -> None:
        import wandb

        entity, _, project = project.rpartition("/")
        self._options: dict[str, Any] = {
            "entity": entity or None,
            "project": project,
            "name": folder.path.name,
            "id": hashlib.sha256(str(resolve_path(folder.path)).encode()).hexdigest()[:16],
            "resume": "allow",
            "config": config.model_dump(
                mode="json", exclude={"launch": True, "cluster": True, "log": {"alert_command"}}
            ),
            "allow_val_change": True,
        }
        # Without it, the client's exit hook waits for its server forever. Older clients lack the setting.
        if "finish_timeout" in wandb.Settings.model_fields:
            self._options["settings"] = {"finish_timeout": background.CLOSE_SECONDS}
        self._wandb = wandb
        self._run: Any = None
        self._unsent = deque[LogEntry]()

    def write(self, items: Sequence[LogEntry]) -> None:
        self._unsent.extend(items)
        if self._run is None:
            run = self._wandb.init(**self._options)
            # The client's own step can only rise, and a resumed run repeats some steps.
            run.define_metric("*", step_metric="step")
            self._run = run
        while self._unsent:
            self._run.log(self._unsent[0].finite())
            self._unsent.popleft()

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()
