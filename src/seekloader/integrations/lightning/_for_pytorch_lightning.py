from pytorch_lightning import Callback

from seekloader.integrations.lightning._callback import Hooks


class SeekloaderCallback(Hooks, Callback):  # type: ignore[misc]
    """Splits and resumes seekloader's loaders. It leaves all others alone."""
