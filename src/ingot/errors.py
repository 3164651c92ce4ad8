"""The errors that Ingot raises."""


class Error(Exception):
    """The base of every error that Ingot raises."""


class OptionError(Error, ValueError):
    """An option, mode or target is unknown or has a bad value."""


class ScheduleError(Error):
    """A schedule was refused. The message names the stage, the loop and a way out."""


class ToolchainError(Error):
    """NVRTC, LLVM or the CUDA driver is missing or has failed."""


class SimulationError(Error):
    """The simulator saw a kernel misbehave."""
