"""The few attributes that Accelerate looks for on a loader."""


class AccelerateMixin:
    pass
