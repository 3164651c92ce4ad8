"""Instructions that steer the cache. None of them changes a value."""

from ingot.ir.dtypes import DType
from ingot.machines import CACHE_LINE, PAGE
from ingot.targets.cpu.builder import Builder, Pointer, Reg


def prefetch(element: Pointer, pages: int) -> None:
    """See `Prefetch`. The low bits of a line's number pick the page, and the others the line within it."""
    builder = element.builder
    address = _number(element)
    if pages > 1:
        shift = (PAGE // CACHE_LINE).bit_length() - 1
        page = (address & CACHE_LINE * (pages - 1)) << shift
        within = (address >> pages.bit_length() - 1) & PAGE - 1
        address = address & -PAGE * pages | page | within
    line = Pointer(builder, builder.assign(f"inttoptr {address} to ptr"), element.dtype)
    for_reading, into_l2, as_data = (builder.constant(n, DType.I32) for n in (0, 2, 1))
    builder.call("void", "llvm.prefetch.p0", line, for_reading, into_l2, as_data)


def stream(start: Pointer, value: Reg) -> None:
    """Stores past the cache if that fills whole lines. AArch64 cores notice such runs of stores by themselves."""
    builder = start.builder
    if value.lanes * value.dtype.size % CACHE_LINE or builder.isa.is_arm:
        start.store(value)
        return
    builder.branch(
        (_number(start) & CACHE_LINE - 1).equals(0),
        lambda: builder.emit(f"store {value}, {start}, align {CACHE_LINE}, !nontemporal !{{i32 1}}"),
        lambda: start.store(value),
    )


def finish_streaming(builder: Builder) -> None:
    """Until this fence, other cores need not see what was streamed."""
    if not builder.isa.is_arm:
        builder.call("void", "llvm.x86.sse.sfence")


def _number(element: Pointer) -> Reg:
    return Reg(element.builder, element.builder.assign(f"ptrtoint {element} to i64"), DType.U64)
