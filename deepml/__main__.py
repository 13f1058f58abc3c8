"""`deepml` and `python -m deepml`."""

import sys

from deepml._command import main

if __name__ == "__main__":
    sys.exit(main())
