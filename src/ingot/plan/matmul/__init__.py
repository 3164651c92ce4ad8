"""How each matmul runs: as a kernel of ours or a library call, padded or not."""
