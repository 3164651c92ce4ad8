"""How a launch gets from Python to every core: the native entry point, and the Python function that calls it.

The arguments travel as one packed record of int64s, since ctypes charges for each argument that it converts:

    threads, blocks, *addresses, *symbols
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cache

import torch

from ingot.ir.loops import Kernel
from ingot.targets.target import Launcher

ENTRY = "ingot.launch"
OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")  # LLVM's and Intel's runtimes have them too


def entry_functions(kernel: Kernel, blocks_function: str) -> str:
    """`i32 ENTRY(record)`, which gives each thread a contiguous range of blocks and returns the first fault.

    The team always has all of PyTorch's threads, however few the blocks: libgomp ends the threads that a smaller
    team leaves out, and the next full team pays to start them again.
    """
    types = ["ptr"] * len(kernel.parameters) + ["i64"] * len(kernel.symbols)
    unpack = "".join(
        f"  %at{at} = getelementptr i64, ptr %record, i64 {at + 2}\n"
        f"  %argument{at} = load {kind}, ptr %at{at}, align 1\n"
        for at, kind in enumerate(types)
    )
    arguments = "".join(f", {kind} %argument{at}" for at, kind in enumerate(types))
    report = "  atomicrmw min ptr %outcome, i32 %fault monotonic\n" if kernel.faults else ""
    return f"""
define internal i32 @ingot.range(ptr %record, i64 %first, i64 %last) nounwind {{
{unpack}  %fault = call i32 @{blocks_function}(i64 %first, i64 %last{arguments})
  ret i32 %fault
}}

define internal void @ingot.share(ptr %job) nounwind {{
  %record = load ptr, ptr %job
  %outcome = getelementptr i64, ptr %job, i64 1
  %count = getelementptr i64, ptr %record, i64 1
  %blocks = load i64, ptr %count, align 1
  %thread = call i32 @omp_get_thread_num()
  %threads = call i32 @omp_get_num_threads()
  %me = zext i32 %thread to i64
  %team = zext i32 %threads to i64
  %before = mul i64 %blocks, %me
  %through = add i64 %before, %blocks
  %first = udiv i64 %before, %team
  %last = udiv i64 %through, %team
  %fault = call i32 @ingot.range(ptr %record, i64 %first, i64 %last)
{report}  ret void
}}

define i32 @{ENTRY}(ptr %record) nounwind {{
  %job = alloca [2 x i64]
  %threads = load i64, ptr %record, align 1
  %count = getelementptr i64, ptr %record, i64 1
  %blocks = load i64, ptr %count, align 1
  %single = icmp eq i64 %threads, 1
  br i1 %single, label %alone, label %team
alone:
  %fault = call i32 @ingot.range(ptr %record, i64 0, i64 %blocks)
  ret i32 %fault
team:
  %outcome = getelementptr i64, ptr %job, i64 1
  store ptr %record, ptr %job
  store i32 {len(kernel.faults)}, ptr %outcome
  %size = trunc i64 %threads to i32
  call void @GOMP_parallel(ptr @ingot.share, ptr %job, i32 %size, i32 0)
  %least = load i32, ptr %outcome
  ret i32 %least
}}
declare void @GOMP_parallel(ptr, ptr, i32, i32)
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()
"""


@cache
def openmp() -> dict[str, int] | None:
    """The addresses of the OpenMP runtime that PyTorch is linked against, if it has one."""
    try:
        library = ctypes.CDLL(torch._C.__file__)  # a look-up searches the libraries that this one depends on
        return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in OPENMP}
    except (OSError, AttributeError):
        return None


def launcher(kernel: Kernel, address: int, threads: Callable[[], int], code: object) -> Launcher:
    """`code` owns the memory at `address`, and lives as long as the launcher does."""
    entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)(address)  # a call releases the GIL
    entry.code = code  # type: ignore[attr-defined]
    pack = struct.Struct(f"qq{len(kernel.parameters)}Q{len(kernel.symbols)}q").pack
    faults, success = kernel.faults, len(kernel.faults)

    def launch(blocks: int, *arguments: int) -> None:
        outcome = entry(pack(threads() if blocks > 1 else 1, blocks, *arguments))
        if outcome != success:
            raise faults[outcome].error(faults[outcome].message)

    return launch
