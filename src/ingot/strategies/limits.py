"""What the strategies for maps, reductions and scans can schedule well. The GEMM's limits are in `gemm/limits.py`.

Each member of a kernel spans its whole frame, or only the rows. A *crossing* reduction folds the rows instead of the
columns, as a norm's weight gradient does, and may ride along. Reductions that all fit one tile go along any axes.
"""

from collections.abc import Iterator

from ingot.ir.funcs import Func
from ingot.machines import Cpu, Gpu, Machine
from ingot.strategies import cpu, gpu
from ingot.strategies.problem import count
from ingot.strategies.proposal import TOO_LARGE, Objection, Proposal

MOST_STATE_BYTES = 192  # of all of a kernel's reductions: any card has the shared memory for 512 threads to exchange it

_OTHER_AXES = "{} ranges over other axes than the rest"


def can_revisit(machine: Machine, rows: int, columns: int, along_rows: bool) -> bool:
    """Whether one kernel can reduce each row and then go over it again, and still keep the machine busy."""
    if isinstance(machine, Cpu):
        return cpu.can_revisit(machine, rows, columns, along_rows)
    return gpu.can_revisit(machine, rows, columns, along_rows)


def can_cross(machine: Machine, columns: int) -> bool:
    """Whether one kernel can reduce along the rows and across them in the same pass."""
    return cpu.can_cross(machine, columns) if isinstance(machine, Cpu) else gpu.can_cross(machine, columns)


def state_objections(proposal: Proposal) -> Iterator[Objection]:
    reductions = [member.func for member in proposal.members if member.reduces]
    if sum(dtype.size for func in reductions for dtype in func.dtypes) > MOST_STATE_BYTES:
        yield TOO_LARGE


def scan_objections(proposal: Proposal, machine: Machine) -> Iterator[Objection]:
    """A scan's kernel goes along each row once, and all its members keep in step."""
    scans = [member for member in proposal.members if member.scanned is not None]
    axes = proposal.frame.axes
    axis = scans[0].scanned
    for member in proposal.members:
        if member.reduces:
            yield Objection("{} is a reduction, which has no place beside the scan {}", member.func, scans[0].func)
        if member.axes != axes or member.scanned not in (None, axis) or axis not in axes:
            yield Objection(_OTHER_AXES, member.func)
    if len(scans) > machine.planning.fusion.most_scans:
        yield TOO_LARGE


def reduces_in_tiles(proposal: Proposal, machine: Machine) -> bool:
    """Whether its reductions go along different axes, none along all the rows, and a tile can be whole along them."""
    frame = proposal.frame
    reductions = [member for member in proposal.members if member.reduces]
    kept = {member.kept for member in reductions}
    if not isinstance(machine, Gpu) or len(kept) < 2 or any(member.axes != frame.axes for member in reductions):
        return False
    whole = frame.axes.difference(frozenset.intersection(*kept))
    is_static = all((axis.extent.constant or 0) > 1 for axis in whole)
    has_shapes = all(member.axes in (frame.axes, *kept) and member.destination is None for member in proposal.members)
    is_own = any(axis.extent.hi > 1 for axis in frame.axes - whole)
    return is_static and has_shapes and is_own and gpu.fits_a_tile(machine, count(whole))


def row_objections(proposal: Proposal, machine: Machine) -> Iterator[Objection]:
    frame = proposal.frame
    axes = frame.axes
    own = {member.func for member in proposal.members}
    crossing = {m.func for m in proposal.members if frame.columns and frame.rows and m.kept == frame.columns}
    for member in proposal.members:
        if member.reduces and member.axes == axes and member.kept not in (frame.rows, frame.columns):
            yield Objection("{} reduces over other axes than the rest", member.func)
        fitting = (axes,) if member.reduces else (axes, frame.rows, frame.columns or axes)
        if member.axes not in fitting:
            yield Objection(_OTHER_AXES, member.func)
        comes_last = member.func in crossing and member.axes != axes
        for source in (access.func for access in member.reads):
            if source in own and (source in crossing) != comes_last:
                yield Objection("{} needs all of {}, which is complete only when the kernel ends", member.func, source)
    if frame.columns:
        yield from _pass_objections(proposal, crossing, machine)


def _pass_objections(proposal: Proposal, crossing: set[Func], machine: Machine) -> Iterator[Objection]:
    """Against crossing reductions and further passes, both of which need a row to stay on the chip."""
    members = proposal.members
    frame = proposal.frame
    along_rows = frame.leading in frame.columns
    is_static = all(axis.extent.constant is not None for axis in frame.columns)
    if crossing:
        if not any(member.reduces and member.func in crossing for member in members):
            yield Objection("one of them is needed once, not for each row")
        # A symbolic row may prove too long. A GPU then makes two passes side by side, which no update may race with.
        can_part = isinstance(machine, Gpu) and not any(member.destination for member in members)
        can_hold = along_rows or (can_part and is_static)  # in tiles
        if not (can_hold and (is_static or can_part) and can_cross(machine, frame.column_count)):
            yield Objection("they reduce over different axes, and a row does not fit in registers")
    late: set[Func] = set()  # the reductions, and what waits for them
    for member in members:
        waits = any(access.func in late for access in member.reads)
        revisits = waits and member.axes == frame.axes
        if revisits and not can_revisit(machine, frame.row_count, frame.column_count, along_rows):
            reason = "{} needs a reduction that has too few results ({}) to fill the machine unsplit"
            yield Objection(reason, member.func, frame.row_count)
        if waits and member.reduces and member.func in crossing and not is_static:
            yield Objection("{} needs a reduction along rows that may not fit in registers", member.func)
        if waits or member.reduces:
            late.add(member.func)
