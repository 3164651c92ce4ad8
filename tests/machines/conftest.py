import shutil

import pytest

from ingot.machines import loading
from ingot.runtime.devices import target_for


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """A copy of the tables' folder, which the compiler reads in place of its own."""

    def forget():
        for cached in (loading.gpu_tables, loading.cpu_table, target_for):
            cached.cache_clear()

    monkeypatch.setattr(loading, "TABLES", shutil.copytree(loading.TABLES, tmp_path / "tables"))
    forget()
    yield loading.TABLES
    forget()
