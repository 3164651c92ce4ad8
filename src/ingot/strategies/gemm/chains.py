"""Which products of a kernel share an accumulator, and which share a loop over K.

a @ b + c @ d              two loops, and the second starts from the first's sums
silu(x @ g) * (x @ u)      one loop, which fetches `x` once
"""

from ingot.ir.rewrite import walk
from ingot.ir.values import Apply, Read
from ingot.schedule import Schedule, Stage
from ingot.schedule.sums import absorbable
from ingot.strategies.gemm.problem import GemmProblem


def chain_sums(s: Schedule, gemm: GemmProblem) -> list[list[Stage]]:
    """Has a product that is added to another start from it, and so take over its accumulator.

    Returns the products of each K loop. Siblings in one loop load what they share once.
    """
    stages = s.stages_of(each.func for each in gemm.products)
    if not gemm.shares_operands:
        for addition in (value for value in gemm.epilogue_values if isinstance(value, Apply) and value.op == "add"):
            for stage in reversed(stages):
                found = absorbable(stage, s.resolve(addition))
                if found and any(isinstance(value, Read) for value in walk([found[0]])):
                    stage.absorb(addition)
                    break
        return [[stage] for stage in s.stages if stage in stages]
    summed = {stage: stage.roots[len(stage.axes) :] for stage in stages}
    return [[stage for stage in stages if summed[stage] == axes] for axes in dict.fromkeys(summed.values())]
