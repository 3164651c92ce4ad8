"""Products with so few results that each thread can hold them all, and so long a K that the whole grid shares it."""

from ingot.index import Var
from ingot.ir.memory import ALIGNED
from ingot.ir.values import Load
from ingot.machines import Gpu
from ingot.schedule import Schedule, Stage
from ingot.strategies.common import bind, finish_in_second_launch, fixed, merged, nest, split, whole_stages
from ingot.strategies.gemm.problem import LINE_VECTORS
from ingot.strategies.gpu.common import combine_partials
from ingot.strategies.problem import Problem, count
from ingot.strategies.recipe import Recipe

RESERVED_SHARED_BYTES = 1024  # that CUDA keeps for each block


def is_tiny(results: int, gpu: Gpu) -> bool:
    return results <= gpu.gemm.tiny.most_results


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    """There are none unless the fusion is one long sum and what follows from it."""
    whole = [func for funcs in problem.passes for func in funcs]
    if len(whole) > 1 or not is_tiny(count(problem.rows), gpu):
        return []
    costs = gpu.gemm.tiny
    run = problem.most_lanes
    staged = run * sum(access.bytes for access in problem.heavy) // count(problem.columns)  # by a thread, at most
    found = []
    for threads, wanted in zip(costs.threads, costs.resident_blocks, strict=True):
        resident = min(wanted, gpu.shared_bytes // (threads * staged + RESERVED_SHARED_BYTES))
        split_k = min(gpu.sms * resident, count(problem.columns) // (threads * run * costs.least_trips))
        if split_k > 1:
            found.append(Recipe(all_results_per_thread, threads=threads, run=run, split_k=split_k))
    return list(dict.fromkeys(found))


def all_results_per_thread(s: Schedule, problem: Problem, threads: int, run: int, split_k: int) -> None:
    """In each trip a thread takes one `run` of K. A second launch adds up what the `split_k` blocks leave."""

    def cut_sum(stage: Stage) -> list[Var]:
        return split(stage, merged(stage, problem.columns), split_k, threads, run)

    loads = [access.value for access in problem.accesses if access.value and access.value.leaves >= {*problem.columns}]
    total = s.stage_of(problem.reductions[0])
    trip, block, thread, k = cut_sum(total)
    s.transform_like(total, whole_stages(s, problem))
    (partial,), second = finish_in_second_launch(s, s.stages_of(problem.reductions), [block])
    outer = {block: "block.x", trip: "serial"}
    bind(partial, outer | {thread: "thread.x"} | {fixed(partial, loop): "unroll" for loop in (k, *problem.rows)})
    for load in loads:
        own = [axis for axis in problem.rows if axis in load.leaves]
        held = partial.cache(load, narrow=True)
        cut_sum(held)
        if _lies_across(problem, load, own):
            fetched = held
            lanes = ALIGNED // load.dtype.size
            held = partial.cache_read(fetched)
            step, x, lane = split(fetched, merged(fetched, [thread, k, *own]), threads, lanes)
            bind(fetched, outer | {step: "unroll", x: "thread.x", lane: "vector"})
            fetched.store_in("shared")
            if (
                count(own) * run // lanes % (LINE_VECTORS // 2) == 0
            ):  # neighbouring threads would start in the same banks
                fetched.swizzle(lanes, LINE_VECTORS, LINE_VECTORS * lanes)
            nest(fetched, partial, trip)
            cut_sum(held)
            step, lane = split(held, merged(held, [k, *own]), lanes)
            inner = {step: "unroll", lane: "vector"}
        else:
            inner = dict.fromkeys(own, "unroll") | {k: "vector"}
        bind(held, outer | {thread: "thread.x"} | inner)
        nest(held, partial, trip)
    combine_partials(s, second, problem.rows, [block])
    s.inline_most(second)


def _lies_across(problem: Problem, load: Load, own: list[Var]) -> bool:
    """Whether an operand is dense, in short lines across K. A block's stretch of it is aligned, though no line is."""
    access = next(access for access in problem.accesses if access.value is load)
    return bool(own) and problem.is_dense(access, (*problem.columns, *own))
