"""Moves that several of a GPU's strategies make."""

from collections.abc import Sequence

from ingot.index import Var
from ingot.ir.funcs import Reduce
from ingot.machines import Gpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, factored_but, fixed, merged, nest, split
from ingot.strategies.problem import Problem, clamp, count, power_of_two_above

LEAST_THREADS = 128  # of a block
MOST_ADDED_IN_TURN = 32  # of the threads' results, by one thread
SPARE_REGISTERS = 24  # that a thread needs for addresses and for the values in flight


def spread_rows(stage: Stage, problem: Problem, per_block: int) -> dict[Var, str]:
    """The loops over rows, if there are any, with their bindings."""
    if not problem.rows:
        return {}
    block, row = split(stage, merged(stage, problem.rows), per_block)
    return {block: "block.x", row: "thread.y"}


def block_per_row(stage: Stage, problem: Problem, axis: str = "block.x") -> dict[Var, str]:
    return {merged(stage, problem.rows): axis} if problem.rows else {}


def room_for_states(reductions: Sequence[Reduce], gpu: Gpu) -> int:
    """How many partial results of each of these reductions a block's shared memory holds."""
    return gpu.shared_bytes // sum(dtype.size for func in reductions for dtype in func.dtypes)


def through_shared(stage: Stage, threads: Var) -> Stage:
    """Has each of the `threads` leave its own results in shared memory, so that they can share out the adding."""
    own = factored_but(stage, [threads])
    own.store_in("shared")
    return own


def combine_partials(s: Schedule, stages: list[Stage], results: Sequence[Var], pieces: Sequence[Var]) -> None:
    """Schedules a second launch. It is bound by latency, so each thread makes few loads, and all at once."""
    total = stages[0]
    deep = clamp(power_of_two_above(count(pieces) / 4), 1, 64)
    block, x = split(total, merged(total, results), min(max(8, 256 // deep), power_of_two_above(count(results))))
    step, y = split(total, merged(total, pieces), deep)
    steps = {fixed(total, step): "unroll"} if count([step]) <= 32 else {step: "serial"}
    bind(total, {block: "block.x", x: "thread.x"} | steps | {y: "thread.y"})
    s.transform_like(total, stages)
    for stage in stages:
        if stage.outputs and not s.producers(stage):  # such as a dropout mask, which would run in the first launch
            nest(stage, total, x)
