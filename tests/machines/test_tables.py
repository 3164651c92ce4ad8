"""A machine is one table: a new one steers the compiler, and a wrong one is refused with its place."""

import pickle
from dataclasses import replace

import pytest
import torch

import ingot
import ingot.compiler
from ingot.errors import TableError
from ingot.machines import cpu_table, gpu_for, gpu_tables, read_gpu
from ingot.strategies import recipes

# Hopper's clusters and dependent launch, but no TMA and no wgmma.
IMAGINARY = """
like = "sm_90a"
sms = 5
shared_bytes = 60_000
largest_cluster = 2

[features]
matrix_instructions = ["mma"]
tma = false
register_reallocation = false

[rates]
launch_us = 9

[kernels.rows]
thread_elements = 2
most_block_elements = 2048

[kernels.long_rows]
shared_shapes = [[64, 2]]
"""


@pytest.fixture
def run_on(tables, monkeypatch):
    """Checks a function against eager. Returns its first kernel's recipe, loops and source."""
    (tables / "imaginary.toml").write_text(IMAGINARY)

    def run(target, f, *arguments):
        taken = []
        built = []

        def automatic(fusion, machine):
            taken.append(recipes(fusion, machine)[0])
            return taken[-1].schedule(fusion, machine)

        def prepare(schedule, target, original=ingot.compiler.prepare):
            built.append(original(schedule, target)())
            return lambda compiled=built[-1]: compiled

        torch.compiler.reset()
        with monkeypatch.context() as patch:
            patch.setattr(ingot.compiler, "automatic", automatic)
            patch.setattr(ingot.compiler, "prepare", prepare)
            compiled = torch.compile(f, backend="ingot", options={"target": target, "matmul": "ingot", "cache": False})
            torch.testing.assert_close(compiled(*arguments), f(*arguments))
        return taken[0], built[0].kernels[0], built[0].sources[0]

    return run


def test_a_new_card_schedules_a_softmax_by_its_numbers(run_on):
    x = torch.randn(300, 1024)
    ours, hoppers = (run_on(target, lambda x: x.softmax(1), x)[0] for target in ("imaginary", "sm_90a"))
    assert (dict(ours.knobs)["per_row"], dict(hoppers.knobs)["per_row"]) == (1024 // 2, 256)

    recipe, kernel, _ = run_on("imaginary", lambda x: x.softmax(1), torch.randn(3, 4000))
    assert (recipe.strategy.__name__, kernel.cluster, int(kernel.thread.extent)) == ("rows_in_shared", 2, 64)


def test_a_new_card_multiplies_with_its_instructions_within_its_limits(run_on):
    a = torch.randint(-3, 4, (640, 256)).half()
    b = torch.randint(-3, 4, (256, 384)).half()
    _, kernel, source = run_on("imaginary", lambda a, b: (a @ b).relu(), a, b)
    assert "mma.sync" in source and "griddepcontrol" in source
    assert "wgmma" not in source and not kernel.tensor_maps
    assert kernel.shared_bytes <= 60_000
    assert int(kernel.block.extent) == 5  # one persistent block on each SM


def test_only_a_card_with_a_table_is_a_target(tables):
    with pytest.raises(ingot.Error, match=r"unknown target 'imaginary'; choose from auto, cpu, sm_80, sm_86"):
        ingot.explain(torch.sin, torch.ones(3), target="imaginary")


def test_the_most_specific_table_is_taken(tables):
    (tables / "acme_x_1.toml").write_text('like = "sm_90a"\nname = "sm_90a"\nsms = 7')
    (tables / "cpu_acme.toml").write_text('like = "cpu"\nname = "cpu"\nprivate_bytes = 7')
    assert [gpu_for(9, 0, model).sms for model in ("ACME X-1", "ACME X-2")] == [7, 132]
    assert [cpu_table(model).private_bytes == 7 for model in ("acme", "other")] == [True, False]
    nearest = {(8, 6): "sm_86", (8, 7): "sm_80", (9, 1): "sm_80", (10, 3): "sm_100", (12, 0): "sm_100"}
    assert all(gpu_for(*capability) is gpu_tables()[name] for capability, name in nearest.items())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('like = "sm_80"\n[rates]\nlunch_us = 1', r"card\.toml: rates\.lunch_us is no entry\. .* launch_us"),
        ("sms = 4", r"card\.toml: architecture is missing.*`like`"),
        ('like = "sm_80"\nsms = "many"', r"sms must be of the type int, and is 'many'"),
        ('like = "sm_80"\nsms = 1.5', r"sms must be of the type int, and is 1\.5"),
        ('like = "sm_80"\nsms = true', r"sms must be of the type int, and is True"),
        ('like = "sm_80"\nrates = 3', r"rates must be a section"),
        ('like = "sm_80"\nfeatures.matrix_instructions = "mma"', r"features\.matrix_instructions must be a list"),
        (
            'like = "sm_80"\nkernels.columns.wide_shapes = [[1]]',
            r"columns\.wide_shapes must have 2 items, and is \[1\]",
        ),
        ('like = "card"', r"card\.toml is like itself"),
        ('like = "other"', r"card\.toml is like itself, through other\.toml"),
        ('like = "sm_81"', r"card\.toml is like sm_81, which is no table\. The tables are .*sm_80"),
        ('like = "cpu"', r"card\.toml: cores is no entry"),
        ("sms = ", r"card\.toml cannot be read: .*(line 1|end of document)"),
    ],
)
def test_a_wrong_table_is_refused(tables, text, message):
    (tables / "card.toml").write_text(text)
    (tables / "other.toml").write_text('like = "card"')
    with pytest.raises(TableError, match=message):
        read_gpu(tables / "card.toml")


def test_a_table_may_have_a_byte_order_mark_and_windows_line_ends(tables):
    (tables / "card.toml").write_text(IMAGINARY)
    plain = read_gpu(tables / "card.toml")
    (tables / "card.toml").write_text(IMAGINARY, encoding="utf-8-sig", newline="\r\n")
    assert read_gpu(tables / "card.toml") == plain
    (tables / "card.toml").write_text(IMAGINARY, encoding="utf-16")
    with pytest.raises(TableError, match="cannot be read"):
        read_gpu(tables / "card.toml")


def test_a_machines_short_key_covers_every_entry():
    gpu = gpu_tables()["sm_90a"]
    scan = replace(gpu.kernels.scan, unroll=3)
    other = replace(gpu, kernels=replace(gpu.kernels, scan=scan))
    assert len({gpu, replace(gpu), pickle.loads(pickle.dumps(gpu)), other}) == 2
    assert repr(gpu) == repr(replace(gpu)) != repr(other)
    assert len(repr(gpu)) < 100
