"""The pipeline: a graph is planned, and each of its fusions is scheduled, lowered, printed and built."""

import logging
import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial

from ingot import codegen
from ingot.ir.funcs import Func, Input
from ingot.ir.fusion import Fusion
from ingot.ir.graph import Argument, Graph
from ingot.ir.plan import Plan
from ingot.machines import Gpu, Machine
from ingot.options import Options
from ingot.plan import MatmulBackend, economise, make_plan
from ingot.runtime import warming
from ingot.runtime.builders import in_background, usable_cores
from ingot.runtime.cache import DiskCache, source_fingerprint
from ingot.runtime.compiled import Compiled
from ingot.runtime.devices import target_for
from ingot.runtime.plans import cached_plan
from ingot.runtime.program import Program
from ingot.runtime.workers import Workers
from ingot.schedule import Schedule, misses, saved
from ingot.strategies import automatic, unless_it_spills
from ingot.targets.target import Target

log = logging.getLogger("ingot")

LEAST_NODES_FOR_WORKERS = 400  # a smaller graph is planned before they have started
MOST_WORKERS = 6  # each takes up to 150 MB, and half a second to start
CORES_PER_WORKER = 2  # the other builds what it has printed


def compile_graph(graph: Graph, options: Options) -> Program:
    # Only the devices on which something is made have a say in the plan.
    made = (node for node in graph.nodes if not (isinstance(node, Input) and isinstance(node.handle, Argument)))
    devices = sorted({node.device for node in made if isinstance(node, Func)})
    machines = [machine_for(device, options) for device in devices]
    workers: Workers | None = None

    def plan_anew() -> Plan:
        nonlocal workers
        workers = _workers_for(graph, machines)
        return plan_graph(graph, options)

    try:
        plan = cached_plan(graph, repr((options, machines)), DiskCache.for_options(options), plan_anew)
        return compile_plan(graph, plan, options, partial(compile_fusion, options, workers=workers))
    finally:
        if workers:
            workers.close()


def _workers_for(graph: Graph, machines: list[Machine]) -> Workers | None:
    """They start while the graph is planned, and then share its kernels."""
    count = min(MOST_WORKERS, usable_cores() // CORES_PER_WORKER)
    is_large = len(graph.nodes) >= LEAST_NODES_FOR_WORKERS and any(isinstance(each, Gpu) for each in machines)
    return Workers(count, codegen.__name__) if is_large and count > 1 else None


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
    options: Options, target: Target, fusion: Fusion, tuned: saved.Saved | None = None, workers: Workers | None = None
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
    is_shared = not chosen and isinstance(target.machine, Gpu)
    remote = workers.submit(codegen.printed_by_rule, fusion, target.machine) if workers and is_shared else None

    def prepare_here() -> partial[Compiled]:
        return prepare((chosen.schedule if chosen else automatic)(fusion, target.machine), target)

    build = None if remote else prepare_here()

    def build_and_keep() -> Compiled:
        text = remote.result() if remote else None
        compiled = replace(_built(text, target) if text else (build or prepare_here())(), saved_in=file)
        if not chosen:
            compiled = unless_it_spills(compiled, fusion, target.machine, lambda other: prepare(other, target)())
        disk.put(key, pickle.dumps(compiled))
        return compiled

    return in_background(build_and_keep)


def prepare(schedule: Schedule, target: Target) -> partial[Compiled]:
    """Lowers and prints. What it returns does the rest, which is native code and can run beside Python."""
    return partial(_built, codegen.printed(schedule, target), target)


def _built(text: codegen.Printed, target: Target) -> Compiled:
    return Compiled(text.kernels, text.sources, tuple(map(target.build, text.sources)), text.scratch, text.schedule)
