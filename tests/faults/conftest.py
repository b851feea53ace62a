import pytest


@pytest.fixture(autouse=True)
def _in_the_test_folder(tmp_path, monkeypatch):
    """A configuration given as a dict counts as lying in the working directory."""
    monkeypatch.chdir(tmp_path)
