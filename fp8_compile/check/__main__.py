"""The command `python -m fp8_compile.check`."""

import sys

from fp8_compile.check.runner import main

if __name__ == "__main__":
    sys.exit(main())
