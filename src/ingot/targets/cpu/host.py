"""The host's own cores and caches, which replace those of its table."""

import os
import platform
from dataclasses import replace

from ingot.machines import Cpu, cpu_table
from ingot.targets.cpu.isa import Isa

# glibc's _SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE and _SC_LEVEL3_CACHE_SIZE, for which Python has no names.
_CACHES = (188, 191, 194)


def host_machine(isa: Isa) -> Cpu:
    table = cpu_table(isa.cpu)
    every = os.cpu_count() or 1
    l1, l2, l3 = (max(0, os.sysconf(name)) if platform.libc_ver()[0] == "glibc" else 0 for name in _CACHES)
    return replace(
        table,
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else every,
        vector_bytes=isa.vector_bytes,
        registers=isa.registers,
        l1_bytes=l1 or table.l1_bytes,
        l2_bytes=l2 or table.l2_bytes,
        l3_bytes=l3 // every or table.l3_bytes,
    )
