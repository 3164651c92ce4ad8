"""What scripts/measure_machine.py writes is a table that its machine then takes."""

import runpy
from dataclasses import asdict, fields
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ingot.machines import cpu_table, gpu_tables
from ingot.machines.costs.gpu import GpuRates
from ingot.runtime.devices import target_for
from ingot.targets.cuda import nvrtc


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "measure_machine.py")))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_measured_machine_takes_its_table(script, tables, tmp_path, device):
    script.main([device, "--into", str(tmp_path / "measured")])
    (written,) = (tmp_path / "measured").iterdir()
    before = target_for(device, "auto").machine
    text = written.read_text()
    written.rename(tables / written.name)
    for cached in (cpu_table, gpu_tables, target_for):
        cached.cache_clear()
    after = target_for(device, "auto").machine
    assert (after.name, after.kernels) == (before.name, before.kernels)
    assert all(rate > 0 and f"{name} = {rate:.3g}\n" in text for name, rate in asdict(after.rates).items())


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_its_kernels_compile_without_spills(script, architecture):
    log = nvrtc.compile_source(script.SOURCE, architecture).log
    assert log.count("Compiling entry function") == log.count(" 0 bytes spill stores") == 4


def test_each_of_a_cards_rates_is_measured_and_loads(script, tables):
    assert all(callable(getattr(script.CardBench, each.name, None)) for each in fields(GpuRates))
    rates = GpuRates(**{each.name: 1.25 * 10**at for at, each in enumerate(fields(GpuRates))})
    (tables / "acme.toml").write_text(str(script.Table("Acme", {"like": "sm_90a", "sms": 3}, rates)))
    assert (gpu_tables()["acme"].sms, gpu_tables()["acme"].rates) == (3, rates)


def test_a_device_that_is_not_there(script, capsys):
    with pytest.raises(SystemExit):
        script.main([f"cuda:{torch.cuda.device_count()}"])
    assert "choose from cpu" in capsys.readouterr().err
