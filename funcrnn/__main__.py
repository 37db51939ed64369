"""`python -m funcrnn`."""

import sys

from funcrnn.cli import main

if __name__ == "__main__":
    sys.exit(main())
