"""What the estimates rest on. Times are in microseconds, and the rates are an H100's. Only their ratios matter."""

TENSOR_RATE = 6.3e6  # 16-bit FLOPs of one processor
CACHE_RATE = 88e3  # bytes from L2 to one processor, while all are busy
LONE_CACHE_RATE = 90e3
COMPUTED_RATE = 14e3  # bytes of operands that a producer warp group computes
LANE_RATE = 220e3  # scalar instructions of one processor
MEMORY_RATE = 2.9e6  # bytes, for the whole card
MEMORY_LATENCY = 0.8
LAUNCH = 2.0


def overlapped(busy: float, traffic: float) -> float:
    """A kernel's time, given how long its processors and its memory would take by themselves."""
    return LAUNCH + max(busy, traffic) + 0.1 * min(busy, traffic)
