"""Less memory, and fewer allocations and launches.

Around fusion:

    in_place        an update goes to the tensor itself, and not to a copy
    peak            a plan whose `lifetimes` take too much memory is fused again, under the rules of `crowding`

These edit the finished plan, in this order:

    multi_tensor    independent launches of one kernel become one
    suballocate     small tensors, and the parts of a concatenation, share an allocation
    donation        a backward writes a result over a saved tensor
"""
