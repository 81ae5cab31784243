"""Public names."""

from mpipar._report.profile import Profile
from mpipar._runtime.profiler import profile
from mpipar._tools.visualize import visualize
