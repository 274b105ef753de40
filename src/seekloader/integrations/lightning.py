"""The adapter for Lightning's Trainer."""


def lightning_callbacks() -> list[object]:
    return []


def pytorch_lightning_callbacks() -> list[object]:
    return []
