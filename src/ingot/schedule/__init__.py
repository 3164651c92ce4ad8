"""Schedules: how a fusion's Funcs become loops, as a list of steps."""

from ingot.schedule.schedule import Schedule
from ingot.schedule.stage import BLOCK_AXES, PRODUCER, THREAD_AXES, Stage

__all__ = ["BLOCK_AXES", "PRODUCER", "THREAD_AXES", "Schedule", "Stage"]
