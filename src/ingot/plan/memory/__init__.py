"""Fewer allocations and launches, once the kernels are settled. These passes edit a plan, in this order.

multi_tensor    independent launches of one kernel become one
suballocate     small tensors, and the parts of a concatenation, share an allocation
donation        a backward writes a result over a saved tensor
"""
