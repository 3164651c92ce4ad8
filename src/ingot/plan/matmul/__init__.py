"""How each `Matmul` runs: as a kernel of ours or a library call, padded or not.

    selection, cpu      which matmuls to try as kernels of ours, and which of those lose to the library
    definition          a matmul as Funcs
    eight_bit           both of those, for int8 and float8 operands
    expand              puts those Funcs into the graph, and stores or copies operands as needed
    pad_rule, padding   which of the library's matmuls get zeros along M, N or K, and the edit that adds them
    operands            the aligned and padded copies that both use

Once expanded, a matmul is an ordinary sum of products, which `ir/contractions.py` recognises like any other.
"""
