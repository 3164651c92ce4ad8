import pytest
import torch
from reference import Reference
from torch.utils._pytree import tree_leaves, tree_map_only


@pytest.fixture
def reference():
    return Reference()


@pytest.fixture
def agrees(reference):
    """Asserts that the lowered `f` gives eager's values, strides and gradients, with only the `library` calls."""

    def run(f, args):
        args = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), args)
        results = [x for x in tree_leaves(f(*args)) if isinstance(x, torch.Tensor)]
        leaves, roots = ([x for x in xs if getattr(x, "requires_grad", False)] for xs in (tree_leaves(args), results))
        seeds = [torch.arange(x.numel()).cos().view(x.shape).to(x.dtype) for x in roots]
        return results, args, torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots else ()

    def check(f, *calls, library=(), dynamic=False, **tolerance):
        compiled = torch.compile(f, backend=reference, fullgraph=True, dynamic=dynamic)
        for args in calls:
            got, want = run(compiled, args), run(f, args)
            torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
            for a, b in zip(got[0], want[0], strict=True):
                assert not b.numel() or a.squeeze().stride() == b.squeeze().stride()
        assert set(reference.library_calls) == set(library)

    torch.manual_seed(0)
    return check
