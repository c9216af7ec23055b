"""One step of the engine: schedule, run, record."""

from collections.abc import Callable
from typing import Protocol

from plait.protocol.request import Output
from plait.protocol.step import StepPlan, StepResult
from plait.scheduler.scheduler import Scheduler


class Pending(Protocol):
    def result(self) -> StepResult: ...


class StepRunner(Protocol):
    runs_ahead: bool

    def forward(self, plan: StepPlan) -> None: ...

    def sample(self) -> Pending: ...


class Core:
    def __init__(self, scheduler: Scheduler, runner: StepRunner, clock: Callable[[], float]) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.overlapped_steps = 0
        self._unseen: Pending | None = None
        self._clock = clock
        self._began = 0.0  # when the unseen step was queued, or the one before it ended

    def step(self) -> list[Output]:
        """Queues a step, and reads the one before it while the device works."""
        plan = self.scheduler.schedule()
        if plan is None:
            return self.drain()
        if self._unseen is None:
            self._began = self._clock()
        self.runner.forward(plan)
        self.overlapped_steps += self._unseen is not None
        outputs = self.drain()
        self._unseen = self.runner.sample()
        return outputs if self.runner.runs_ahead else self.drain()

    def drain(self) -> list[Output]:
        """Waits for the unseen step, if there is one."""
        pending, self._unseen = self._unseen, None
        if pending is None:
            return []
        result, began, self._began = pending.result(), self._began, self._clock()
        return self.scheduler.record(result, self._began - began)
