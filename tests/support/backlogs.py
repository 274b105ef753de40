"""Having a few open rows saved as those of thousands of ranks are."""

from seekloader.orders.backlog import Backlog
from seekloader.state import backlogs


def as_if_large(monkeypatch, bulky=True):
    """They are named by their positions. If `bulky`, ranks save shares of those that they load."""
    monkeypatch.setattr(backlogs, "_LISTED_ROWS", 0)
    if bulky:
        monkeypatch.setattr(Backlog, "is_bulky", lambda self, ranks: ranks > 1 and self.size > 0)
