"""Make verl's PPO and SFT trainers use our loader. See docs/verl.md.

    VERL_USE_EXTERNAL_MODULES=seekloader.integrations.verl

verl has no hook for its loader, so importing this module patches verl, and nothing else.
"""

from seekloader.integrations.verl.patches import install
from seekloader.integrations.verl.resume import DataLoader

__all__ = ["DataLoader"]

install()
