"""The result of a check, and the checklist that runs each check on every host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from blankverse.distributed.hosts import Hosts
from blankverse.errors import RunError, UserError, first_line


class Check(NamedTuple):
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    remedy: str | None = None

    @property
    def passed(self) -> bool:
        return self.status != "failed"


class CheckError(Exception):
    """A check's failure with a more specific remedy than the check's default."""

    def __init__(self, detail: str, remedy: str) -> None:
        super().__init__(detail)
        self.remedy = remedy


class NotApplicableError(Exception):
    """A check has nothing to test here. The message says why."""


@dataclass
class Checklist:
    """Runs checks in lockstep with the other hosts, so that all hosts have the same results."""

    hosts: Hosts
    on_result: Callable[[Check], None]
    results: list[Check] = field(default_factory=list)

    def run(self, name: str, check: Callable[[], str], remedy: str) -> bool:
        """Run `check`, which returns what it found or raises, and report whether it passed on every host."""
        self.hosts.set_activity(f"checking {name}")
        try:
            own = Check(name, "passed", check())
        except NotApplicableError as reason:
            own = Check(name, "skipped", str(reason))
        except CheckError as error:
            own = Check(name, "failed", str(error), error.remedy)
        except Exception as error:  # Broken hardware can raise any type, and the other checks are still useful.
            detail = str(error) if isinstance(error, UserError | RunError) else first_line(error)
            own = Check(name, "failed", detail, remedy)
        self.results.append(Check(*self.hosts.gather_and_broadcast(own, _merge_results)))
        self.on_result(self.results[-1])
        return self.results[-1].status == "passed"


def _merge_results(by_host: Sequence[Sequence]) -> Check:
    """Return the first host's failure, naming the hosts that failed, or else host 0's result."""
    checks = [Check(*check) for check in by_host]
    failed = [host for host, check in enumerate(checks) if not check.passed]
    if not failed or len(checks) == 1:
        return checks[0]
    hosts = "every host" if len(failed) == len(checks) else f"host(s) {', '.join(map(str, failed))}"
    return checks[failed[0]]._replace(detail=f"on {hosts}: {checks[failed[0]].detail}")
