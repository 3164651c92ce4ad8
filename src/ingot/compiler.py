"""The pipeline: a graph is planned, and each of its fusions is scheduled, lowered, printed and built."""

import logging
import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial

from ingot.ir.funcs import Func, Input
from ingot.ir.fusion import Fusion
from ingot.ir.graph import Argument, Graph
from ingot.ir.plan import Plan
from ingot.lower import lower
from ingot.machines import Machine
from ingot.options import Options
from ingot.plan import MatmulBackend, economise, make_plan
from ingot.runtime import warming
from ingot.runtime.builders import in_background
from ingot.runtime.cache import DiskCache, source_fingerprint
from ingot.runtime.compiled import Compiled
from ingot.runtime.devices import target_for
from ingot.runtime.plans import cached_plan
from ingot.runtime.program import Program
from ingot.schedule import Schedule, misses, saved
from ingot.strategies import automatic, unless_it_spills
from ingot.targets.target import Target

log = logging.getLogger("ingot")


def compile_graph(graph: Graph, options: Options) -> Program:
    # Only the devices on which something is made have a say in the plan.
    made = (node for node in graph.nodes if not (isinstance(node, Input) and isinstance(node.handle, Argument)))
    devices = sorted({node.device for node in made if isinstance(node, Func)})
    settings = repr((options, [machine_for(device, options) for device in devices]))
    plan = cached_plan(graph, settings, DiskCache.for_options(options), partial(plan_graph, graph, options))
    return compile_plan(graph, plan, options, partial(compile_fusion, options))


def compile_plan(
    graph: Graph, plan: Plan, options: Options, compile: Callable[[Target, Fusion], Future[Compiled]]
) -> Program:
    if graph.backward_info is not None:  # the backward is compiled for the strides that this plan saves with
        graph.backward_info.padded = plan.padded

    @cache
    def is_steered(fusion: Fusion, device: str) -> bool:
        return saved.find(options.schedules, fusion, machine_for(device, options)) is not None

    plan = economise(plan, partial(machine_for, options=options), graph.donated, is_steered)
    return load_plan(plan, options, compile)


def load_plan(plan: Plan, options: Options, compile: Callable[[Target, Fusion], Future[Compiled]]) -> Program:
    if not options.late_builds:
        compile = warming.only_in_warm_up(compile)
    program = Program(plan, partial(target_for, name=options.target), compile)
    if options.cuda_graphs:
        program.use_cuda_graphs()
    return program


def plan_graph(graph: Graph, options: Options, backends: Mapping[str, MatmulBackend] | None = None) -> Plan:
    return make_plan(graph, partial(machine_for, options=options), options, backends)


def machine_for(device: str, options: Options) -> Machine:
    return target_for(device, options.target).machine


def compile_fusion(
    options: Options, target: Target, fusion: Fusion, tuned: saved.Saved | None = None
) -> Future[Compiled]:
    """The user's own schedule wins over the `tuned` one, and that over the rule's."""
    disk = DiskCache.for_options(options)
    own = saved.find(options.schedules, fusion, target.machine)
    misses.note(options.schedules, fusion, target.machine, own)
    chosen = own or tuned
    file = own.path.name if own else ""
    steps = f"saved {file}: {chosen.steps}" if chosen else "automatic"
    key = "\n".join((source_fingerprint(), target.toolchain, repr(target.machine), fusion.text, steps))
    if (entry := disk.get(key)) is not None:
        found: Future[Compiled] = Future()
        found.set_result(pickle.loads(entry))
        log.debug("Found %s in the cache", fusion.title)
        return found
    log.debug("Compiling %s for %s", fusion.title, target.machine.name)
    build = prepare((chosen.schedule if chosen else automatic)(fusion, target.machine), target)

    def build_and_keep() -> Compiled:
        compiled = replace(build(), saved_in=file)
        if not chosen:
            compiled = unless_it_spills(compiled, fusion, target.machine, lambda other: prepare(other, target)())
        disk.put(key, pickle.dumps(compiled))
        return compiled

    return in_background(build_and_keep)


def prepare(schedule: Schedule, target: Target) -> partial[Compiled]:
    """Lowers and prints. What it returns does the rest, which is native code and can run beside Python."""
    lowered = lower(schedule)
    sources = tuple(map(target.source, lowered.kernels))

    def build(text: str) -> Compiled:
        return Compiled(lowered.kernels, sources, tuple(map(target.build, sources)), lowered.scratch, text)

    return partial(build, str(schedule))
