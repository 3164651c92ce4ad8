"""From a graph to a plan: what is stored, what is fused, and in which order it all runs.

A graph is Funcs, matmuls and calls on the host. A plan is allocations, library calls and launches, each launch with
one `Fusion` for the strategies to schedule. `planner.py` lists the passes in order. They lie in folders by job:

    rewrites/   algebra that saves a pass over memory, such as online softmax
    matmul/     whether a matmul is our kernel or the library's, and whether it is padded
    grouped/    the same for grouped matmuls, and their tables of tiles
    layout/     the strides of the tensors that no user sees
    fusion/     which Funcs are stored, and which share a kernel
    memory/     writes in place, the peak of memory, and fewer allocations and launches

The docstrings of rewrites/, layout/ and fusion/ say where a new rule goes. Every pass takes one `Context`, and no pass
changes a graph: it makes another with a `GraphEdit`. Tuned numbers are in `machines/costs/{planning,gemm}.py`.

The *host* is what runs a plan, outside its kernels. A *step* here is one entry of a plan, and not a schedule's. A
matmul is *ours* if it becomes a generated kernel, and else the *library's*, which is a call of ATen.
"""

from ingot.plan.context import MatmulBackend
from ingot.plan.planner import economise, make_plan

__all__ = ["MatmulBackend", "economise", "make_plan"]
