"""Looking into a state, and making one that no loader would write."""

from seekloader.state.format import seal, unseal


def fields(state):
    """Its fields by name, as JSON values. Those at their defaults are left out."""
    return unseal(state)


def forged(state, **changes):
    """`state` with other fields and a checksum to match, to reach the checks behind that."""
    return seal(unseal(state) | changes)
