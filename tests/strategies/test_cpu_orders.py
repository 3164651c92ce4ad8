"""How the planner cuts a program for the CPU when its tensors lie in different orders."""

import pytest
import torch

import ingot
from ingot.machines import cpu_table
from ingot.targets.cpu import AVX2, AVX512, CpuTarget, Isa, host


def kernels(f, *arguments):
    """The ops of each, once the result has been checked."""
    torch.testing.assert_close(torch.compile(f, backend="ingot")(*arguments), f(*arguments), rtol=1e-4, atol=1e-4)
    return [{op.split(".")[1] for op in kernel.ops} for kernel in ingot.explain(f, *arguments).kernels]


def test_a_reduction_gets_a_copy_of_the_operand_that_lies_across():
    copy, total = kernels(lambda x, y: (x * y.t()).sum(1), torch.randn(301, 270), torch.randn(270, 301))
    assert copy == {"clone"} and "sum" in total


def test_a_small_reduction_gets_none():
    assert len(kernels(lambda x, y: (x * y.t()).sum(1), torch.randn(31, 27), torch.randn(27, 31))) == 1


def test_a_scan_gets_a_copy_in_the_order_of_its_result():
    assert kernels(lambda x: x.t().cumsum(1), torch.rand(301, 270)) == [{"clone"}, {"cumsum"}]


def test_a_transposed_result_is_not_stored_by_a_reduction():
    def f(x):
        return (x / x.amax(1, keepdim=True)).t().contiguous()

    assert not any({"amax", "div"} <= ops for ops in kernels(f, torch.rand(301, 270)))


@pytest.mark.parametrize(("batch", "count"), [(2, 1), (8, 2)])
def test_a_tensor_that_is_often_repeated_is_transposed_once(batch, count):
    assert len(kernels(lambda x, b: x + b.t(), torch.randn(batch, 201, 170), torch.randn(170, 201))) == count


def test_elements_are_gathered_once():
    def f(x, index):
        y = x[:, index]
        return y - y.mean(0)

    found = kernels(f, torch.randn(1100, 90), torch.randint(90, (70,)))
    assert [ops for ops in found if "index" in ops] == [{"index"}]


def test_a_gather_reads_one_tensor():
    def f(x, y, index):
        return (x + y).gather(1, index)

    x, y = torch.randn(2, 301, 270)
    assert kernels(f, x, y, torch.randint(270, (301, 270))) == [{"add"}, {"gather"}]


@pytest.mark.parametrize(("capability", "vector_bytes"), [("AVX512", 64), ("AVX2", 32)])
def test_code_is_held_to_avx2_when_eager_is(capability, vector_bytes, monkeypatch):
    monkeypatch.setattr(Isa, "host", lambda: AVX512)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    target = CpuTarget()
    assert target.machine.vector_bytes == vector_bytes
    source = "define void @f(ptr %p) {\n%x = load <16 x float>, ptr %p\n%y = fadd <16 x float> %x, %x\n"
    assembly = target.assembly(source + "store <16 x float> %y, ptr %p\nret void\n}")
    assert ("zmm" in assembly) == (vector_bytes == 64)


@pytest.mark.parametrize("reported", [0, 1 << 16])
def test_caches_are_the_hosts_where_it_reports_them(reported, monkeypatch):
    monkeypatch.setattr(host.platform, "libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr(host.os, "sysconf", lambda name: reported)
    assert host.host_machine(AVX2).l2_bytes == (reported or cpu_table().l2_bytes)
