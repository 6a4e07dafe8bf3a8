"""`python -m exact8` is the `exact8` command."""

from .cli import main

if __name__ == "__main__":
    main()
