"""The `mpipar` command. `doctor` sees internals through `_report.installation`, and `plan` through a Rehearsal."""
