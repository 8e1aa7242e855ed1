"""How many files this process may have open."""

import sys

RESERVED = 16  # the standard streams, the lock, and what imports and clean-ups open for a moment
PLENTY = 1 << 20


def usable_descriptors() -> int:
    if sys.platform == "win32":
        return PLENTY
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return PLENTY if limit == resource.RLIM_INFINITY else limit - RESERVED
