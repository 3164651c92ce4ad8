"""Grouped matmuls as kernels of our own. `ir/groups.py` has their two forms.

selection     which to try, and which of those lose to the library
tables        where each group starts, and the table of tiles
definition    a grouped matmul as Funcs
expand        puts those into the graph, in slices where that lets a gate or its backward be the epilogue
"""
