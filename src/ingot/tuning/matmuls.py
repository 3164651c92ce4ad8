"""Chooses the backend of each matmul: ours or the library's, padded or not.

The graph is planned once for each. A plan is never run whole, since its calls may have effects or draw random
numbers. The steps that all plans share cancel out, and the rest fall into *regions* that have no op in common. Each
step is timed alone, on tensors of our own, and each region takes the backend with the least sum.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from ingot.compiler import plan_graph
from ingot.ir.funcs import Origin
from ingot.ir.graph import Graph, Matmul
from ingot.ir.plan import Launch, Plan
from ingot.machines import Gpu
from ingot.plan import MatmulBackend
from ingot.plan.matmul.definition import fits_tensor_cores
from ingot.plan.sizes import Sizes
from ingot.runtime.devices import target_for
from ingot.tuning import records
from ingot.tuning.reporting import log, skipping
from ingot.tuning.samples import LibraryGemm, can_sample, working_on
from ingot.tuning.schedules import TracedVariant, Tuner, subject_of
from ingot.tuning.timing import Timer, Work, clearly_faster

RIVALS = {
    MatmulBackend.AUTO: (MatmulBackend.INGOT, MatmulBackend.STORED, MatmulBackend.PADDED, MatmulBackend.UNPADDED),
    MatmulBackend.INGOT: (MatmulBackend.STORED,),
    MatmulBackend.LIBRARY: (MatmulBackend.PADDED, MatmulBackend.UNPADDED),
}


@dataclass(frozen=True)
class _Step:
    subject: str  # the same for the same work
    nodes: frozenset[str]  # of the traced graph
    work: Launch | LibraryGemm = field(compare=False)


Region = dict[MatmulBackend, list[_Step]]  # the default backend comes first


def fastest_plan(graph: Graph, default: Plan, tuner: Tuner) -> Plan:
    options = tuner.options
    matmuls = {each.origin: each for each in graph.matmuls() if each.origin and fits_tensor_cores(each)}
    devices = {matmul.device for matmul in matmuls.values()}
    if len(devices) != 1:
        return default
    target = target_for(device := devices.pop(), options.target)
    if not isinstance(target.machine, Gpu) or (timer := tuner.timer_for(device, target.machine)) is None:
        return default
    sizes = Sizes(default.hints)
    names = [matmul.name for matmul in matmuls.values()]
    steps = {MatmulBackend(options.matmul): _steps(default, matmuls, device, sizes)}
    for backend in RIVALS[MatmulBackend(options.matmul)]:
        with skipping(f"the plan in which matmuls are {backend.value}"):
            steps[backend] = _steps(plan_graph(graph, options, dict.fromkeys(names, backend)), matmuls, device, sizes)
    regions = _regions(steps)
    keys = [records.record_key(_subject(region), target, timer) for region in regions]
    choices = {key: records.read(tuner.disk, key) for key in keys}
    untimed = {key: region for key, region in zip(keys, regions, strict=True) if choices[key] is None}
    if untimed and timer.is_ready():
        with skipping("the choice of backends for the matmuls"), working_on(device):
            needed = {step.subject: step.work for each in untimed.values() for own in each.values() for step in own}
            seconds = _seconds(needed, tuner, timer, device, sizes)
            for key, region in untimed.items():
                choices[key] = _choose(region, seconds, key, tuner)
    chosen = {
        node: backend
        for key, region in zip(keys, regions, strict=True)
        for backend in region
        if choices[key] == [backend.value]
        for node in _nodes(region)
    }
    return plan_graph(graph, options, chosen) if chosen else default


def _steps(plan: Plan, matmuls: Mapping[Origin, Matmul], device: str, sizes: Sizes) -> list[_Step]:
    """The steps in which plans can differ."""
    found = []
    for step in plan.steps:
        if isinstance(step, Launch) and step.device == device:
            found.append(_Step(subject_of(step, sizes), frozenset(origin.node for origin in step.origins), step))
        elif isinstance(step, Matmul) and step.origin is not None and step.origin in matmuls:
            product = LibraryGemm.of(step, matmuls[step.origin], sizes)
            found.append(_Step(str(product), frozenset([step.origin.node]), product))
    return found


def _regions(steps: Mapping[MatmulBackend, list[_Step]]) -> list[Region]:
    """Of the backends that give a region the same steps, it keeps the first."""
    shared = set.intersection(*map(set, steps.values()))
    differing = {backend: [step for step in own if step not in shared] for backend, own in steps.items()}
    parts: list[frozenset[str]] = []
    for step in (step for own in differing.values() for step in own):
        touched = [part for part in parts if not part.isdisjoint(step.nodes)]
        parts = [part for part in parts if part not in touched] + [step.nodes.union(*touched)]
    regions = []
    for part in parts:
        distinct: dict[Hashable, tuple[MatmulBackend, list[_Step]]] = {}
        for backend, own in differing.items():
            inside = [step for step in own if not part.isdisjoint(step.nodes)]
            distinct.setdefault(_subjects(inside), (backend, inside))
        if len(distinct) > 1:
            regions.append(dict(distinct.values()))
    return regions


def _subjects(steps: Iterable[_Step]) -> tuple[str, ...]:
    return tuple(sorted(step.subject for step in steps))


def _subject(region: Region) -> str:
    """It names no node, so the layers of a model share one record."""
    return "\n".join(f"{backend.value}: {_subjects(steps)}" for backend, steps in region.items())


def _nodes(region: Region) -> set[str]:
    return {node for steps in region.values() for step in steps for node in step.nodes}


def _choose(region: Region, seconds: Mapping[str, float], key: str, tuner: Tuner) -> list[str]:
    """A backend with a step that has no time is left out. If that is the default backend, it stays."""
    totals = {
        backend.value: sum(seconds[step.subject] for step in steps)
        for backend, steps in region.items()
        if all(step.subject in seconds for step in steps)
    }
    log.info("Seconds for each backend of %s: %s", ", ".join(sorted(_nodes(region))), totals)
    winners = clearly_faster(list(totals.values())) if next(iter(region)).value in totals else []
    choice = [list(totals)[at] for at in winners[:1]]
    records.write(tuner.disk, key, choice, totals)
    return choice


def _seconds(
    steps: Mapping[str, Launch | LibraryGemm], tuner: Tuner, timer: Timer, device: str, sizes: Sizes
) -> dict[str, float]:
    """The time of each step that can be run."""
    started = {}
    for subject, step in steps.items():
        if isinstance(step, Launch) and can_sample(step.fusion, sizes):
            with skipping(step.fusion.name):
                traced = TracedVariant(step, sizes, tuner.options)
                started[subject] = traced, tuner.compile(traced.target, traced.fusion)
    works: dict[str, Work] = {}
    for subject, step in steps.items():
        with skipping(step.fusion.name if isinstance(step, Launch) else subject):
            if isinstance(step, LibraryGemm):
                work = step.work(device)
            elif subject in started:
                traced, compiled = started[subject]
                work = traced.sample().work(traced.load(compiled))
            else:
                continue
            work()
            works[subject] = work
    return dict(zip(works, timer.seconds(list(works.values())), strict=True)) if works else {}
