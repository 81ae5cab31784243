"""`python -m mpipar`, which is the `mpipar` command."""

import sys

from mpipar._cli.command import main

sys.exit(main())
