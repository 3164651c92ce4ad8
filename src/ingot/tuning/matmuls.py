"""Chooses between our matmuls and the library's, by timing the plans that each value of the option `matmul` gives.

A plan is never run whole, since its calls may have effects or draw random numbers. The steps that all plans share
cancel out. Each of the rest is timed alone, on tensors of our own, and a plan's time is the sum.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import and_

from ingot.compiler import plan_graph
from ingot.index import ZERO, span
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View
from ingot.ir.graph import Call, Graph
from ingot.ir.machine import Gpu
from ingot.ir.memory import ALIGNED
from ingot.ir.plan import Launch, Plan
from ingot.plan.sizes import Sizes
from ingot.runtime.devices import target_for
from ingot.tuning import records
from ingot.tuning.reporting import log, skipping
from ingot.tuning.samples import can_sample, noise, working_on
from ingot.tuning.schedules import Traced, Tuner, subject_of
from ingot.tuning.timing import Timer, Work, clearly_faster


@dataclass(frozen=True)
class _Operand:
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # as far as it decides alignment
    elements: int


@dataclass(frozen=True)
class _Product:
    """A call of the library's matmul."""

    target: Callable[..., object]
    operands: tuple[_Operand, ...]
    kwargs: tuple[tuple[str, object], ...]

    def work(self, device: str) -> Work:
        tensors = [
            noise(each.offset + each.elements, each.dtype, device, seed).as_strided(
                each.shape, each.strides, each.offset
            )
            for seed, each in enumerate(self.operands)
        ]
        return partial(self.target, *tensors, **dict(self.kwargs))


def fastest_plan(graph: Graph, default: Plan, tuner: Tuner) -> Plan:
    options, calls = tuner.options, _contested(graph)
    devices = {call.args[0].func.device for call in calls}
    if options.matmul != "auto" or len(devices) != 1:
        return default
    target = target_for(device := devices.pop(), options.target)
    if not isinstance(target.machine, Gpu) or (timer := tuner.timer_for(device, target.machine)) is None:
        return default
    plans = {"auto": default}
    for matmul in ("library", "ingot"):
        with skipping(f"the plan with matmul={matmul!r}"):
            plans[matmul] = plan_graph(graph, replace(options, matmul=matmul))
    sizes = Sizes(default.hints)
    steps = {name: _steps(plan, calls, device, sizes) for name, plan in plans.items()}
    counts = {name: Counter(subject for subject, _ in listed) for name, listed in steps.items()}
    subjects = "\n".join(f"{name}: {sorted(count.items())}" for name, count in counts.items())
    key = records.record_key(subjects, target, timer)
    choice = records.read(tuner.disk, key)
    if choice is None and timer.is_ready():
        with skipping("the choice between our matmuls and the library's"), working_on(device):
            shared = reduce(and_, counts.values())
            own = {name: count - shared for name, count in counts.items()}
            needed = {subject: step for name in own for subject, step in steps[name] if subject in own[name]}
            totals = _totals(own, _seconds(needed, tuner, timer, device, sizes))
            log.info("Seconds in the steps that differ, for each value of matmul: %s", totals)
            winners = clearly_faster(list(totals.values())) if "auto" in totals else []
            choice = [list(totals)[at] for at in winners[:1]]
            if "auto" in totals:
                records.write(tuner.disk, key, choice, totals)
    return plans.get(choice[0], default) if choice else default


def _contested(graph: Graph) -> list[Call]:
    """The matmuls that a kernel of ours could replace."""
    calls = (node for node in graph.nodes if isinstance(node, Call))
    return [call for call in calls if call.define is not None and call.define(*call.args, **call.kwargs)]


def _steps(plan: Plan, calls: list[Call], device: str, sizes: Sizes) -> list[tuple[str, Launch | _Product]]:
    """The steps in which plans can differ, each with a text that is the same for the same work."""
    views = {call.origin: call.args for call in calls}
    found: list[tuple[str, Launch | _Product]] = []
    for step in plan.steps:
        if isinstance(step, Launch) and step.device == device:
            found.append((subject_of(step, sizes), step))
        elif isinstance(step, Call) and step.define is not None and step.origin in views:
            operands = tuple(_operand(*pair, sizes) for pair in zip(step.args, views[step.origin], strict=True))
            product = _Product(step.target, operands, tuple(step.kwargs.items()))
            found.append((f"{step.target} of {operands} with {step.kwargs}", product))
    return found


def _operand(handle: object, view: View, sizes: Sizes) -> _Operand:
    """A handle with no layout of its own is a whole tensor that the host already holds."""
    strides = handle.strides if hasattr(handle, "strides") else view.func.layout
    offset, elements = sizes.of(getattr(handle, "offset", ZERO)) % ALIGNED, sizes.of(span(view.shape, strides))
    return _Operand(view.dtype, tuple(map(sizes.of, view.shape)), tuple(map(sizes.of, strides)), offset, elements)


def _seconds(
    steps: Mapping[str, Launch | _Product], tuner: Tuner, timer: Timer, device: str, sizes: Sizes
) -> dict[str, float]:
    """The time of each step that can be run."""
    started, works = {}, {}
    for subject, step in steps.items():
        if isinstance(step, Launch) and can_sample(step.fusion, sizes):
            with skipping(step.fusion.name):
                traced = Traced(step, sizes, tuner.options)
                started[subject] = traced, tuner.compile(traced.target, traced.fusion)
    for subject, step in steps.items():
        with skipping(step.fusion.name if isinstance(step, Launch) else subject):
            if isinstance(step, _Product):
                work = step.work(device)
            elif subject in started:
                traced, compiled = started[subject]
                work = traced.sample().work(traced.load(compiled))
            else:
                continue
            work()
            works[subject] = work
    return dict(zip(works, timer.seconds(list(works.values())), strict=True)) if works else {}


def _totals(counts: Mapping[str, Counter[str]], seconds: Mapping[str, float]) -> dict[str, float]:
    """A plan with a step that has no time is left out."""
    return {
        name: sum(seconds[subject] * times for subject, times in count.items())
        for name, count in counts.items()
        if count.keys() <= seconds.keys()
    }
