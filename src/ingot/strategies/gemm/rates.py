"""How the times of overlapping work add up."""


def together(*times: float) -> float:
    """How long work takes that overlaps, given how long each part would take alone. Parts that are alike interfere."""
    return float(sum(time**4 for time in times) ** (1 / 4))
