"""The strides of the tensors that no user sees.

    matmul_layouts      aligned rows around matmuls
    saved_tensors       padded strides that a forward and its backward agree on
    dimension_order     the innermost dimension of a tensor between two of our kernels
    transposing_copies  a copy in another order, for a kernel that cannot transpose. `cpu_orders` has the CPU's cases
    host_views          how the host gets eager's strides all the same
    strides             the arithmetic that they share

To add a layout rule, write a function that returns new strides for some Funcs, as `better_orders` does. It must leave
alone those in `Boundary.with_fixed_strides`. Call it in `planner._fused` before fusion, apply it with
`editing.with_strides`, and report it with `notes.on_layouts`. New strides make new Funcs, so build the `Boundary` again
from the new graph. The strides of a matmul's operands and results are settled earlier, by `MatmulLayouts`.
"""
