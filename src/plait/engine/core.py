"""One step of the engine: schedule, run, record."""

from collections.abc import Callable
from typing import Protocol

from plait.engine.guides import Guides
from plait.ops.types import Masks
from plait.protocol.request import Output, Request
from plait.protocol.step import Nodes, StepPlan, StepResult
from plait.scheduler.scheduler import Scheduler


class Pending(Protocol):
    def result(self) -> StepResult: ...


class StepRunner(Protocol):
    runs_ahead: bool

    def forward(self, plan: StepPlan) -> None: ...

    def nodes(self) -> Nodes | None: ...

    def sample(self, masks: Masks | None) -> Pending: ...


class Core:
    def __init__(self, scheduler: Scheduler, runner: StepRunner, clock: Callable[[], float], guides: Guides) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.guides = guides
        self.overlapped_steps = 0
        self._unseen: Pending | None = None
        self._clock = clock
        self._began = 0.0  # when the unseen step was queued, or the one before it ended

    def add(self, request: Request) -> None:
        (self.guides.compile if request.guided else self.scheduler.add)(request)

    def abort(self, keys: list[int]) -> list[Output]:
        """Gives the last output of each request that had not ended."""
        outputs = [_nothing(key) for key in keys if self.guides.compiles(key)]
        return self._ended(outputs + [sequence.report() for sequence in self.scheduler.abort(keys)])

    def step(self) -> list[Output]:
        """Queues a step. While the device works, it reads the step before and builds this one's masks."""
        for request in self.guides.compiled():
            self.scheduler.add(request)
        plan = self.scheduler.schedule()
        if plan is None:
            return self.drain() + self._abort_failures()
        if self._unseen is None:
            self._began = self._clock()
        self.runner.forward(plan)
        self.overlapped_steps += self._unseen is not None
        outputs = self.drain()
        masks = self.guides.masks(self.scheduler.sampled, self.runner.nodes()) if plan.guided else None
        self._unseen = self.runner.sample(masks)
        outputs += self._abort_failures()
        return outputs if self.runner.runs_ahead else outputs + self.drain()

    def drain(self) -> list[Output]:
        """Waits for the unseen step, if there is one."""
        pending, self._unseen = self._unseen, None
        if pending is None:
            return []
        result, began, self._began = pending.result(), self._began, self._clock()
        return self._ended(self.scheduler.record(result, self._began - began))

    def _ended(self, outputs: list[Output]) -> list[Output]:
        for index, output in enumerate(outputs):
            if output.finish and (error := self.guides.end(output.key)):
                outputs[index] = _nothing(output.key, error)
        return outputs

    def _abort_failures(self) -> list[Output]:
        if failures := self.guides.failures():
            self.abort(list(failures))
        return [_nothing(key, error) for key, error in failures.items()]


def _nothing(key: int, error: str = "") -> Output:
    return Output(key, [], [], [], 0, 0, "abort", error=error)
