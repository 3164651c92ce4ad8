"""A kernel as one LLVM function, which runs a range of its blocks."""

from ingot.index import NEVER, ZERO, as_expr
from ingot.ir.dtypes import DType
from ingot.ir.instructions import Prefetch
from ingot.ir.loops import Block, Declare, For, If, Kernel, Let, LoopKind, Statement, Store
from ingot.ir.memory import Buffer, Memory
from ingot.ir.values import Apply, Bitcast, Cast, Checked, Const, Holds, IndexValue, Load, Temp, Value
from ingot.targets.cpu.access import VectorAccess, stored_as
from ingot.targets.cpu.arithmetic import ARITHMETIC, minimum
from ingot.targets.cpu.builder import Builder, Pointer, Reg
from ingot.targets.cpu.caching import finish_streaming, prefetch
from ingot.targets.cpu.casts import cast
from ingot.targets.cpu.elementary import ELEMENTARY
from ingot.targets.cpu.indices import IndexScope
from ingot.targets.cpu.isa import Isa
from ingot.targets.cpu.library import call_library
from ingot.targets.cpu.straighten import straighten
from ingot.targets.cpu.unswitch import Stretch, stretches


def blocks_function(kernel: Kernel, isa: Isa, name: str) -> str:
    """`i32 name(first, last, *parameters, *symbols)`, with the declarations that it needs.

    It returns the position in `kernel.faults` of the first that failed, or -1.
    """
    builder = Builder(isa)
    printer = _Printer(kernel, builder)
    symbols = {symbol: Reg(builder, f"%symbol{at}", DType.I64) for at, symbol in enumerate(kernel.symbols)}
    with builder.loop(Reg(builder, "%first", DType.I64), Reg(builder, "%last", DType.I64)) as block:
        printer.block(kernel.body, IndexScope(builder, {kernel.block: block, **symbols}, {kernel.thread: ZERO}))
    if kernel.streamed:
        finish_streaming(builder)
    builder.emit(f"ret {printer.fault.load()}")
    pointers = [f"ptr noalias {printer.addresses[buffer].name}" for buffer in kernel.parameters]
    parameters = ", ".join(["i64 %first", "i64 %last", *pointers, *map(str, symbols.values())])
    head = f"define internal i32 @{name}({parameters}) nounwind {{"
    return "\n".join([head, builder.body(), "}", *builder.declarations.values()])


def apply(op: str, *operands: Reg) -> Reg:
    if op in ARITHMETIC:
        return ARITHMETIC[op](*operands)
    if op in ELEMENTARY and operands[0].dtype is DType.F32:
        return ELEMENTARY[op](*operands)
    return call_library(op, *operands)


class _Printer:
    def __init__(self, kernel: Kernel, builder: Builder) -> None:
        self.builder = builder
        self.faults = kernel.faults
        self.streamed = kernel.streamed
        self.inputs = set(kernel.parameters) - kernel.written
        self.addresses: dict[Buffer, Pointer] = {}
        for at, buffer in enumerate(kernel.parameters):
            if buffer.memory is not Memory.GLOBAL:
                raise TypeError(f"a CPU kernel takes addresses, but `{buffer}` is in {buffer.memory.value} memory")
            self.addresses[buffer] = Pointer(builder, f"%buffer{at}", stored_as(buffer.dtype))
        for buffer in kernel.shared:  # a block has one thread, so what it shares is its own
            self.declare(buffer)
        self.fault = builder.spill(builder.constant(-1, DType.U32))

    def declare(self, buffer: Buffer) -> None:
        if buffer not in self.addresses:  # the copies of an unrolled body share one allocation
            self.addresses[buffer] = self.builder.allocate(stored_as(buffer.dtype), int(buffer.size), buffer.alignment)

    def block(self, block: Block, scope: IndexScope) -> None:
        for statement in block:
            self.statement(statement, scope)

    def statement(self, statement: Statement, scope: IndexScope) -> None:
        match statement:
            case Let(temp, value):
                scope.registers[temp] = self.value(value, scope)
            case Store(buffer, index, value, mask):
                access = VectorAccess(scope, buffer, self.addresses[buffer], index, mask)
                access.store(self.value(value, scope), past_cache=buffer in self.streamed)
            case Prefetch(source=source, pages=pages):
                if (place := (source.buffer, index := scope.settle(source.index))) not in scope.done:
                    scope.done[place] = None
                    prefetch(self.addresses[source.buffer] + scope.index(index), pages)
            case Declare(buffer):
                self.declare(buffer)
            case If(condition, then, otherwise):
                margins = scope.settle(condition).margins
                self.builder.branch(
                    scope.holds(margins),
                    lambda: self.block(then, scope.branched()),
                    lambda: self.block(otherwise, scope.branched(failed=margins)),
                )
            case For():
                self.loop(statement, scope)
            case _:
                raise TypeError(f"a CPU kernel cannot hold a {type(statement).__name__}")

    def loop(self, loop: For, scope: IndexScope) -> None:
        extent = scope.settle(loop.var.extent)
        if loop.kind is LoopKind.UNROLLED or extent.constant in (0, 1):
            for step in range(int(extent)):
                self.block(loop.body, scope.nested(unrolled=scope.unrolled | {loop.var: as_expr(step)}))
        elif loop.kind is LoopKind.VECTOR:
            self.vector(loop.body, scope.nested(lane=loop.var))
        else:
            with self.builder.loop(self.builder.constant(0, DType.I64), scope.index(extent)) as counter:
                inner = scope.branched()
                inner.registers[loop.var] = counter
                self.block(loop.body, inner)

    def vector(self, body: Block, scope: IndexScope) -> None:
        condition, simpler = straighten(body, scope)
        if not simpler or condition is NEVER:
            self.unswitched(body, scope)
        else:
            usual = scope.branched(simpler=simpler)
            rare = scope.branched()
            self.builder.branch(
                scope.holds(condition.margins), lambda: self.unswitched(body, usual), lambda: self.block(body, rare)
            )

    def unswitched(self, body: Block, scope: IndexScope) -> None:
        def first_of(remaining: list[Stretch]) -> None:
            if not remaining:
                self.block(body, scope.branched())
                return
            stretch, *others = remaining
            inside = scope.branched(decided=stretch.decided)
            self.builder.branch(
                scope.holds(stretch.condition.margins), lambda: self.block(body, inside), lambda: first_of(others)
            )

        if found := stretches(body, scope):
            first_of(found)
        else:
            self.block(body, scope)

    def value(self, value: Value, scope: IndexScope) -> Reg:
        operands = [self.value(operand, scope) for operand in value.operands]
        match value:
            case Temp():
                return scope.registers[value]
            case Const():
                return self.constant(value)
            case Apply():
                return apply(value.op, *operands)
            case Cast():
                return cast(operands[0], value.dtype)
            case Bitcast():
                return operands[0].view(value.dtype)
            case IndexValue():
                e = scope.settle(value.expr)
                is_narrow = e.fits_32_bits and scope.varies(e)
                return scope.index(e, DType.I32 if is_narrow else value.dtype).resize(value.dtype)
            case Holds():
                return scope.holds(scope.settle(value.predicate).margins)
            case Load():
                return self.load(value, scope)
            case Checked():
                checked, ok = operands
                failed = (scope.holds(scope.settle(value.mask).margins) & ~ok).any()
                earlier = self.fault.load()
                self.fault.store(failed.select(minimum(earlier, self.faults.index(value.fault)), earlier))
                return ok.select(checked, 0)
        raise TypeError(f"a CPU kernel cannot hold a {type(value).__name__}")

    def load(self, value: Load, scope: IndexScope) -> Reg:
        """The copies of an unrolled body share their loads of inputs, which LLVM cannot see to under a mask."""
        key = value.buffer, scope.settle(value.index), scope.settle(value.mask), scope.lane
        if value.loaded or value.buffer not in self.inputs or key not in scope.done:
            scope.done[key] = VectorAccess(
                scope, value.buffer, self.addresses[value.buffer], value.index, value.mask
            ).load()
        return scope.done[key]  # type: ignore[no-any-return]

    def constant(self, value: Const) -> Reg:
        # As bits, which keeps a NaN's payload.
        if value.dtype.is_half or value.dtype.is_float8 or value.value != value.value:
            return self.builder.constant(value.bits, DType(f"uint{value.dtype.bits}")).view(value.dtype)
        return self.builder.constant(value.value, value.dtype)
