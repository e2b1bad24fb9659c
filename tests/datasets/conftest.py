import logging

import pytest


@pytest.fixture(autouse=True)
def _propagate_logs_to_caplog(monkeypatch, caplog):
    """Reset the package logger, which a CLI invocation in a previous test may have configured."""
    log = logging.getLogger("divalign_cli")
    monkeypatch.setattr(log, "propagate", True)
    monkeypatch.setattr(log, "handlers", [])
    caplog.set_level(logging.INFO, log.name)
