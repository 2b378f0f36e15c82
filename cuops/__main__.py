"""`python -m cuops`."""

import sys

from cuops._cli import main

if __name__ == "__main__":
    sys.exit(main())
