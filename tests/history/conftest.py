import pytest
from daily_logs import DAYS, write_day


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day in DAYS:
        write_day(day)
