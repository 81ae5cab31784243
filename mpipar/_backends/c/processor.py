"""What kernels need to know about this host's processor."""

import platform
from functools import cache
from pathlib import Path


@cache
def _description() -> dict[str, str]:
    """The fields that Linux lists for the first core."""
    try:
        with Path("/proc/cpuinfo").open() as info:
            pairs = (line.partition(":") for line in info.read(1 << 14).partition("\n\n")[0].splitlines())
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in pairs}


@cache
def features() -> tuple[str, ...]:
    """The instruction sets that it has, or where those are not listed, its kind."""
    listed = _description().get("flags") or _description().get("Features")
    return tuple(listed.split()) if listed else (platform.machine(), platform.processor())


def is_intel() -> bool:
    """Whether it is one that MKL is tuned for. On AMD's, MKL runs at as little as half of their speed."""
    return _description().get("vendor_id") == "GenuineIntel"


def gains_from_bfloat16() -> bool:
    """Whether `vdpbf16ps` multiplies faster than float32 does. Intel's cores run it at a lower rate."""
    return "avx512_bf16" in features() and not is_intel()


def second_level_cache_bytes() -> int:
    """Of one core, at the least. Processors with AVX-512 have 1 MiB or more."""
    return 1 << (20 if "avx512f" in features() else 19)
