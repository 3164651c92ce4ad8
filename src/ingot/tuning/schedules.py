"""Chooses each fusion's schedule by timing its recipes, at the sizes that were traced."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from ingot.compiler import compile_fusion
from ingot.ir.fusion import Fusion
from ingot.ir.plan import Launch, Plan
from ingot.machines import Machine
from ingot.options import Options
from ingot.plan.sizes import Sizes
from ingot.runtime.cache import DiskCache
from ingot.runtime.compiled import Compiled
from ingot.runtime.devices import target_for
from ingot.runtime.variants import Variants
from ingot.schedule import saved
from ingot.strategies import recipes
from ingot.targets.target import Target
from ingot.tuning import records
from ingot.tuning.reporting import log, progress, skipping
from ingot.tuning.samples import Sample, can_sample, working_on
from ingot.tuning.timing import Timer, clearly_faster

Steps = tuple[str, ...]  # of a schedule, as they print. The empty tuple stands for the rule's choice.


class TracedVariant:
    """The variant of a launch that was traced. It is the only one that is timed, so no call ever waits for a timer."""

    def __init__(self, launch: Launch, sizes: Sizes, options: Options) -> None:
        self.launch = launch
        self.sizes = sizes
        self.target = target_for(launch.device, options.target)
        self._variants = partial(Variants, launch.fusion, (), self.target, launch.device)
        variants = self._variants(partial(compile_fusion, options, self.target))
        self._key = variants.expected(sizes.hints)
        self.fusion = variants.specialised(self._key)

    def load(self, compiled: Future[Compiled]) -> Callable[..., None]:
        return self._variants(lambda _: compiled)[self._key]

    def sample(self) -> Sample:
        return Sample(self.launch.fusion, self.sizes, self.launch.device)


def subject_of(launch: Launch, sizes: Sizes) -> str:
    return f"{launch.fusion.text}\nat {[sizes.of(symbol) for symbol in launch.fusion.symbols]}"


class Tuner:
    """Holds the choices for one graph."""

    def __init__(self, options: Options, timer_for: Callable[[str, Machine], Timer | None]) -> None:
        self.options = options
        self.timer_for = timer_for
        self.disk = DiskCache.for_options(options)
        self._chosen: dict[tuple[Target, str], Steps] = {}
        self._started: dict[tuple[Target, str, Steps], Future[Compiled]] = {}

    def compile(self, target: Target, fusion: Fusion) -> Future[Compiled]:
        return self._start(target, fusion, self._chosen.get((target, fusion.text), ()))

    def tune(self, plan: Plan) -> None:
        """All candidates are built, in parallel, before any is timed, so that the builds do not disturb the timer."""
        untimed = progress(self._untimed(plan), "compiling candidates")
        races = []
        for traced, timer, key in untimed:
            if len(candidates := self._candidates(traced)) > 1:
                races.append((traced, timer, key, candidates))
        if races:
            wait(self._started.values())
        for traced, timer, key, candidates in progress(races, "timing kernels"):
            with skipping(f"the tuning of {traced.fusion.name}"), working_on(traced.launch.device):
                steps, seconds = self._race(traced, timer, candidates)
                self._chosen[traced.target, traced.fusion.text] = steps
                records.write(self.disk, key, steps, seconds)

    def _untimed(self, plan: Plan) -> list[tuple[TracedVariant, Timer, str]]:
        """Adopts the choices that are on record, and returns the fusions that have none and can be timed now."""
        sizes = Sizes(plan.hints)
        found = []
        launches = {(step.device, step.fusion.text): step for step in plan.steps if isinstance(step, Launch)}
        for launch in launches.values():
            traced = TracedVariant(launch, sizes, self.options)
            target = traced.target
            fusion = traced.fusion
            timer = self.timer_for(launch.device, target.machine)
            if timer is None or (target, fusion.text) in self._chosen:
                continue
            if saved.find(self.options.schedules, fusion, target.machine):
                continue
            if not can_sample(launch.fusion, sizes):
                log.info("Skipped the tuning of %s: its indices, checks or sizes depend on data", fusion.name)
                continue
            key = records.record_key(subject_of(launch, sizes), target, timer)
            recorded = records.read(self.disk, key)
            self._chosen[target, fusion.text] = tuple(recorded or ())
            if recorded is None and timer.is_ready():
                found.append((traced, timer, key))
        return found

    def _candidates(self, traced: TracedVariant) -> dict[Steps, str]:
        """Starts to compile each distinct schedule, and gives its recipe's name. The default is the first."""
        fusion = traced.fusion
        machine = traced.target.machine
        default, *rivals = recipes(fusion, machine)
        self._start(traced.target, fusion, ())
        candidates: dict[Steps, str] = {(): repr(default)}
        seen = {tuple(map(str, default.schedule(fusion, machine).steps))} if rivals else set()
        for recipe in rivals:
            with skipping(f"{recipe} for {fusion.name}"):
                if (steps := tuple(map(str, recipe.schedule(fusion, machine).steps))) not in seen:
                    seen.add(steps)
                    self._start(traced.target, fusion, steps)
                    candidates[steps] = repr(recipe)
        return candidates

    def _race(
        self, traced: TracedVariant, timer: Timer, candidates: dict[Steps, str]
    ) -> tuple[Steps, dict[str, float]]:
        name = traced.fusion.name
        sample = traced.sample()
        launches: dict[Steps, Callable[..., None]] = {(): traced.load(self._start(traced.target, traced.fusion, ()))}
        for steps in filter(None, candidates):
            with skipping(f"{candidates[steps]} for {name}"):
                launch = traced.load(self._start(traced.target, traced.fusion, steps))
                sample.work(launch)()
                launches[steps] = launch
        seconds = timer.seconds([sample.work(launch) for launch in launches.values()])
        times = {candidates[steps]: own for steps, own in zip(launches, seconds, strict=True)}
        log.debug("Seconds for %s: %s", name, times)
        for at in clearly_faster(seconds):
            steps = list(launches)[at]
            if sample.agree(launches[()], launches[steps]):
                log.info("Chose %s for %s: %.2f times as fast", candidates[steps], name, seconds[0] / seconds[at])
                return steps, times
            log.warning("Skipped %s for %s: its results differ from the default's", candidates[steps], name)
        return (), times

    def _start(self, target: Target, fusion: Fusion, steps: Steps) -> Future[Compiled]:
        """A candidate is compiled from its printed steps, so what is timed is exactly what a record brings back."""
        if (key := (target, fusion.text, steps)) not in self._started:
            tuned = saved.Saved(
                Path("a tuning record"), target.machine.name, planned=True, definition=[], steps=list(steps)
            )
            self._started[key] = compile_fusion(self.options, target, fusion, tuned if steps else None)
        return self._started[key]
