"""The loader's settings that a state is judged by, outside any pass."""

import weakref
from typing import Any


class Settings:
    """Torch lets them be changed at any time. A strong reference would keep workers alive."""

    def __init__(self, loader: Any) -> None:
        self._loader: Any = weakref.ref(loader)
        self._latest: tuple[int, bool] = (loader.num_workers, loader.in_order)

    def __getstate__(self) -> dict[str, Any]:
        return {"_loader": None, "_latest": self._read()}

    @property
    def num_workers(self) -> int:
        return self._read()[0]

    @property
    def in_order(self) -> bool:
        return self._read()[1]

    def _read(self) -> tuple[int, bool]:
        if (loader := self._loader and self._loader()) is not None:
            self._latest = (loader.num_workers, loader.in_order)
        return self._latest
