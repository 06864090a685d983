import signal
import sys
from pathlib import Path

import pytest
from hypothesis import Phase, settings

from quorumfit.cli import main

# Shrinking a failure costs minutes when each example is a fit.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")

# A background job ignores Ctrl-C, and so would the tests of it and their child processes.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data and peers' answers, which is not part of the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data in ../shared/data is absent")
    return folder


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command line in this process. Return its output, or else its error message."""

    def run(*words, fails=False):
        monkeypatch.setattr(sys, "argv", ["quorumfit", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        assert bool(stop.value.code) == fails, stop.value.code
        return stop.value.code if fails else capsys.readouterr().out

    return run
