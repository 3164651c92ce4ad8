"""How a launch gets from Python to every core.

Python makes one call, to a dispatcher that all kernels share. ctypes charges for each argument that it converts, so
they travel as one packed record of 64-bit words:

    entry, threads, blocks, the record's bytes, *addresses, *symbols

The records of consecutive kernels are put end to end, and the dispatcher runs them all.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from functools import cache

import torch

from ingot.ir.loops import Kernel
from ingot.targets.cpu.library import address_in_torch

ENTRY = "ingot.entry"
DISPATCH = "ingot.dispatch"
OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")  # LLVM's and Intel's runtimes have them too

# Runs the records in order until one fails, and then returns its number and its outcome as the halves of one word.
# Gives each thread a contiguous range of blocks, and returns the least of their outcomes. A team has all of PyTorch's
# threads however few the blocks: libgomp ends those that a smaller team leaves out, and must then start them again.
DISPATCHER = f"""
define i64 @{DISPATCH}(ptr %records, i64 %count) nounwind {{
start:
  br label %next
next:
  %number = phi i64 [0, %start], [%following, %passed]
  %record = phi ptr [%records, %start], [%after, %passed]
  %outcome = call i32 @launch(ptr %record)
  %failed = icmp ne i32 %outcome, -1
  br i1 %failed, label %report, label %passed
passed:
  %field = getelementptr i64, ptr %record, i64 3
  %bytes = load i64, ptr %field, align 1
  %after = getelementptr i8, ptr %record, i64 %bytes
  %following = add i64 %number, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %next, label %done
report:
  %high = shl i64 %number, 32
  %low = zext i32 %outcome to i64
  %both = or i64 %high, %low
  ret i64 %both
done:
  ret i64 -1
}}

define internal i32 @launch(ptr %record) nounwind {{
  %job = alloca [2 x i64]
  %field = getelementptr i64, ptr %record, i64 1
  %threads = load i64, ptr %field, align 1
  %single = icmp eq i64 %threads, 1
  br i1 %single, label %alone, label %team
alone:
  %own = call i32 @share(ptr %record, i32 0, i32 1)
  ret i32 %own
team:
  %outcome = getelementptr i64, ptr %job, i64 1
  store ptr %record, ptr %job
  store i32 -1, ptr %outcome
  %size = trunc i64 %threads to i32
  call void @GOMP_parallel(ptr @worker, ptr %job, i32 %size, i32 0)
  %least = load i32, ptr %outcome
  ret i32 %least
}}

define internal void @worker(ptr %job) nounwind {{
  %record = load ptr, ptr %job
  %thread = call i32 @omp_get_thread_num()
  %threads = call i32 @omp_get_num_threads()
  %own = call i32 @share(ptr %record, i32 %thread, i32 %threads)
  %failed = icmp ne i32 %own, -1
  br i1 %failed, label %report, label %done
report:
  %outcome = getelementptr i64, ptr %job, i64 1
  atomicrmw umin ptr %outcome, i32 %own monotonic
  br label %done
done:
  ret void
}}

define internal i32 @share(ptr %record, i32 %thread, i32 %threads) nounwind {{
  %entry = load ptr, ptr %record, align 1
  %field = getelementptr i64, ptr %record, i64 2
  %blocks = load i64, ptr %field, align 1
  %arguments = getelementptr i64, ptr %record, i64 4
  %me = zext i32 %thread to i64
  %team = zext i32 %threads to i64
  %before = mul i64 %blocks, %me
  %through = add i64 %before, %blocks
  %first = udiv i64 %before, %team
  %last = udiv i64 %through, %team
  %own = call i32 %entry(i64 %first, i64 %last, ptr %arguments)
  ret i32 %own
}}

declare void @GOMP_parallel(ptr, ptr, i32, i32)
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()
"""


def entry_function(kernel: Kernel, blocks_function: str) -> str:
    """Unpacks the record. The kernel proper is a function of its own, since only parameters can be `noalias`."""
    types = ["ptr"] * len(kernel.parameters) + ["i64"] * len(kernel.symbols)
    lines = [f"define i32 @{ENTRY}(i64 %first, i64 %last, ptr %arguments) nounwind {{"]
    for at, kind in enumerate(types):
        lines.append(f"  %field{at} = getelementptr i64, ptr %arguments, i64 {at}")
        lines.append(f"  %argument{at} = load {kind}, ptr %field{at}, align 1")
    arguments = "".join(f", {kind} %argument{at}" for at, kind in enumerate(types))
    lines.append(f"  %outcome = call i32 @{blocks_function}(i64 %first, i64 %last{arguments})")
    return "\n".join([*lines, "  ret i32 %outcome", "}"])


@cache
def openmp() -> dict[str, int] | None:
    """The addresses of the OpenMP runtime that PyTorch is linked against, if it has one."""
    found = {name: address for name in OPENMP if (address := address_in_torch(name))}
    return found if len(found) == len(OPENMP) else None


class Queue:
    """Launches that wait for `run`, which makes one native call of them."""

    __slots__ = ("kept", "launchers", "records")

    def __init__(self) -> None:
        self.launchers: list[CpuLauncher] = []
        self.records: list[bytes] = []
        self.kept: list[object] = []  # what owns memory that only the records refer to

    def run(self) -> None:
        if self.records and (outcome := self.launchers[0].dispatch(b"".join(self.records), len(self.records))) >= 0:
            number, position = divmod(outcome, 1 << 32)
            fault = self.launchers[number].faults[position]
            raise fault.error(fault.message)


class CpuLauncher:
    def __init__(self, kernel: Kernel, dispatcher: int, entry: int, code: object) -> None:
        """`code` owns the memory at `entry`, and lives as long as the launcher does."""
        self.entry = entry
        self.code = code
        self.faults = kernel.faults
        self.dispatch = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)(dispatcher)  # without the GIL
        layout = struct.Struct(f"Qqqq{len(kernel.parameters)}Q{len(kernel.symbols)}q")
        self.pack = layout.pack
        self.bytes = layout.size
        self.threads: Callable[[], int] = torch.get_num_threads if openmp() else lambda: 1

    def enqueue(self, queue: Queue, blocks: int, *arguments: int) -> None:
        queue.launchers.append(self)
        threads = self.threads() if blocks > 1 else 1
        queue.records.append(self.pack(self.entry, threads, blocks, self.bytes, *arguments))

    def __call__(self, blocks: int, *arguments: int) -> None:
        self.enqueue(queue := Queue(), blocks, *arguments)
        queue.run()
