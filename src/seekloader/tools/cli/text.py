"""Printing text that came from a file or from somebody's code."""

import sys


def plain(text: object) -> str:
    """One line with no character that a terminal would act on, or that it cannot encode."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def fail(command: str, message: object, lines: bool = False) -> int:
    """Report a usage error, in one line unless it has `lines`. Returns the exit status."""
    parts = str(message).splitlines() if lines else [message]
    print(f"seekloader {command}: " + "\n".join(map(plain, parts)), file=sys.stderr)
    return 2
