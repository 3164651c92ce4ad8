"""What runs a compiled program: its launches, and the cache of its kernels."""
