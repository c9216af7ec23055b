"""One step of the engine: schedule, run, record."""

from collections.abc import Callable
from typing import Protocol

from plait.engine.guides import Guides
from plait.ops.types import Masks
from plait.protocol.request import Output, Request, aborted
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
        self._planned: StepPlan | None = None
        self._clock = clock
        self._began = 0.0  # when the unseen step was queued, or the one before it ended

    def add(self, request: Request) -> None:
        (self.guides.open if request.guided else self.scheduler.add)(request)

    def abort(self, keys: list[int]) -> list[Output]:
        """Gives the last output of each request that had not ended."""
        outputs = [aborted(key) for key in keys if key in self.guides.compiling]
        return self._ended(outputs + [sequence.report() for sequence in self.scheduler.abort(keys)])

    def step(self) -> list[Output]:
        """Queues a step, and reads the one before it while the device works."""
        for request in self.guides.compiled():
            self.scheduler.add(request)
        if plan := self._planned or self.scheduler.schedule():
            return self._run(plan, plans_on=self.runner.runs_ahead)
        return self._abort_failures() + self.drain()

    def drain(self) -> list[Output]:
        """Waits for every step that has been planned."""
        outputs = self._run(self._planned, plans_on=False) if self._planned else []
        return outputs + self._record(self._wait())

    def _run(self, plan: StepPlan, plans_on: bool) -> list[Output]:
        """While the masks are being made, it records the step before and, if it `plans_on`, plans the next."""
        if self._unseen is None:
            self._began = self._clock()
        self.runner.forward(plan)
        self.overlapped_steps += self._unseen is not None
        result = self._wait()
        if plan.guided:
            self.guides.begin(self.scheduler.sampled_keys, self.runner.nodes())
        outputs = self._record(result)
        self._planned = self.scheduler.schedule() if plan.guided and plans_on else None
        self._unseen = self.runner.sample(self.guides.masks() if plan.guided else None)
        outputs += self._abort_failures()
        return outputs if self.runner.runs_ahead else outputs + self.drain()

    def _wait(self) -> StepResult | None:
        pending, self._unseen = self._unseen, None
        if pending is None:
            return None
        result = pending.result()
        self.guides.saw(result.tokens)
        return result

    def _record(self, result: StepResult | None) -> list[Output]:
        if result is None:
            return []
        began, self._began = self._began, self._clock()
        return self._ended(self.scheduler.record(result, self._began - began))

    def _ended(self, outputs: list[Output]) -> list[Output]:
        for output in outputs:
            if output.finish:
                self.guides.end(output.key)
        return outputs

    def _abort_failures(self) -> list[Output]:
        failures = self.guides.failures()
        return [failures[output.key] for output in self.abort(list(failures))] if failures else []
