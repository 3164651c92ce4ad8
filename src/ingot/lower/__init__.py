"""From a schedule to the loop IR. A schedule that cannot be shown to be right is refused here."""

from ingot.lower.driver import Lowered, lower

__all__ = ["Lowered", "lower"]
