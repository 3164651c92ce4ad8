"""8-bit matmuls against float64: every scaling, type, group, epilogue and form of kernel, at ragged sizes."""

import pytest
import torch
from eight_bit_cases import EPILOGUES, GROUPS, KINDS, TYPES, Case
from matmul_cases import covering, form, product_stages

from ingot.strategies.gemm.skinny import streamed

FORMS = {
    "rule": {},
    "one_group": form(64, 64, 1, stages=2),
    "tall": form(256, 32, 2, stages=2, prefetch="shared"),
    "ping_pong": form(64, 64, 2, ping_pong=True),
    "cluster": form(128, 64, 2, cluster=2, stages=2),
    "split_k": form(64, 32, 1, split_k=2),
    "deferred": form(128, 64, 2) | {"deferred": 16},
    "skinny": {},
}
NEEDS_HOPPER = ("tall", "cluster", "deferred")
SMALL = [(141, 144, 304), (70, 272, 400)]
LARGE = [*SMALL, (1003, 528, 464), (517, 784, 1104), (2304, 2048, 768)]
RESULTS = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]


def fitted(name, case):
    """The nearest case that the form can take."""
    fields = vars(case).copy()
    if name in ("split_k", "deferred", "skinny") and case.group == "summed":
        fields["group"] = "gated"
    if name in ("split_k", "skinny") and case.epilogue == "column_sums":
        fields["epilogue"] = "gelu"
    if name == "deferred" and case.result is torch.float32:
        fields["result"] = torch.bfloat16
    if name == "skinny":
        fields |= {"sizes": (case.sizes[0] % 23 + 2, *case.sizes[1:])}
        fields["version"] = 1 if case.kind == "square_run" else case.version
    return Case(**fields).as_the_library_takes_it()


def cases(device, target, sizes, count, marks=(), skip=0):
    forms = [name for name in FORMS if target != "sm_89" or name not in NEEDS_HOPPER]
    dimensions = [forms, *map(list, (KINDS, TYPES, GROUPS, EPILOGUES)), sizes, RESULTS, [False, True], [1, 2]]
    drawn = [(name, fitted(name, Case(*rest))) for name, *rest in covering(dimensions, count)[skip:]]
    return [
        pytest.param(device, target, name, case, id=f"{device}-{target}-{name}-{case}", marks=marks)
        for name, case in drawn
    ]


@pytest.mark.parametrize(
    ("device", "target", "form", "case"),
    [
        *cases("cpu", "sm_90a", SMALL, 8),
        *cases("cpu", "sm_89", SMALL, 2),
        *cases("cpu", "sm_90a", SMALL, 100, pytest.mark.slow, skip=8),
        *cases("cpu", "sm_89", SMALL, 40, pytest.mark.slow, skip=2),
        *cases("cuda", "auto", LARGE, 130, pytest.mark.gpu),
    ],
)
def test_a_group_of_8_bit_products_is_right(steering, device, target, form, case):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    steering.knobs = FORMS[form]
    if form in ("rule", "skinny"):
        steering.strategy = streamed if form == "skinny" else None
    else:
        steering.sms = 2 if device == "cpu" else 6
    args = case.arguments(device)
    case.check(torch.compile(case.function, backend="ingot", options={"target": target}, dynamic=False)(*args), args)
    assert sum(len(product_stages(schedule)) for schedule in steering.schedules) == case.matmuls
