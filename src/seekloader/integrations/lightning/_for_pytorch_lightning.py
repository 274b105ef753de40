from pytorch_lightning import Callback

from seekloader.integrations.lightning._callback import _Callback


class SeekloaderCallback(_Callback, Callback):  # type: ignore[misc]
    """Splits and resumes seekloader's loaders. It leaves all others alone."""
