"""Which Funcs are stored, and which share a kernel.

    boundary        what the host sees of a graph
    inline          every other Func is inlined, or else is a *root*, which is computed once
    dependencies    each root starts as a *group* of its own, in a `topological_order`
    fuse            tries to join pairs of groups, those that share the most bytes first
    group           puts both in one *frame* of axes, and `slices` evens out the widths of sibling products
    legality        lists the objections to their union
    pricing         weighs a doubtful union against its parts, by the estimate of their times
    extract         cuts each group loose as a `Fusion`, over `canonical_axes`
    scatters        does so for a scatter, and `row_scatters` for one that stays within its rows
    writes          a write to part of a tensor is a root, which is stored in that part
    memo            decides once for all the layers of a model

To add a fusion rule: a pair that should be tried goes into `Fuser._candidates`. A reason why a union would be wrong or
would waste memory traffic goes into `legality.py`. A shape of kernel that no strategy can schedule is refused by
`strategies.objections`, so a new shape needs a strategy, and no change here. Whether a Func is recomputed in its
readers is decided before all that, by `Inliner._is_root`.

Objections are memoised by the structure of the two groups. One that depends on names, origins or the rest of the graph
goes into `Fuser._joined`, before the memo is asked.
"""
