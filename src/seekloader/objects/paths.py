"""Names of files, taken so that the data may move to another folder."""


def without_shared_folder(names: list[str]) -> list[str]:
    """Each name from the last slash of the text that all of them begin with."""
    first, last = min(names, default=""), max(names, default="")
    shared = next((at for at, char in enumerate(first) if char != last[at]), len(first))
    start = first.rfind("/", 0, shared) + 1
    return [name[start:] for name in names]
