"""`python -m seekloader` is the `seekloader` command."""

from seekloader.tools.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
