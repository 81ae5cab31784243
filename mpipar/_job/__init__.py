"""The life of a job: launchers, the start of MPI, the watchdog and exits."""
