"""NumPy arithmetic without warnings about overflow and NaN, which generated kernels do not give either."""

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np

if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
    # NumPy keeps its error state in a context variable. Entering a copy of a context in which it is set already is
    # ten times as quick as `errstate`, which takes longer than a small sum.
    with np.errstate(all="ignore"):
        _QUIET = contextvars.copy_context()

    def quiet_runner() -> Callable[..., Any]:
        """`runner(function, *arguments)` makes one call. Not for users' functions, which need their own context."""
        return _QUIET.copy().run

else:

    @np.errstate(all="ignore")
    def _run(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    def quiet_runner() -> Callable[..., Any]:
        """The same for NumPy 1, which keeps the state for each thread."""
        return _run
