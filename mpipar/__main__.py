"""`python -m mpipar`, which is the `mpipar` command."""

import sys

from mpipar._tools.command import main

sys.exit(main())
