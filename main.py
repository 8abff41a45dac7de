"""The `awr` command, for running from a checkout."""

import sys

from awr_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
