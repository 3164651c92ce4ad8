"""What the estimates rest on. Times are in microseconds, and the rates are fitted to an H100's times."""

TENSOR_RATE = 6.3e6  # 16-bit FLOPs that one processor sustains in a whole kernel
LANE_RATE = 220e3  # scalar instructions of one processor
CACHE_RATE = 78e3  # bytes from L2 to one processor, while all are busy
LONE_CACHE_RATE = 166e3
MEMORY_RATE = 2.95e6  # bytes, for the whole card
MEMORY_LATENCY = 0.8
LAUNCH = 1.8


def together(*times: float) -> float:
    """How long work takes that overlaps, given how long each part would take alone. Parts that are alike interfere."""
    return float(sum(time**4 for time in times) ** (1 / 4))
