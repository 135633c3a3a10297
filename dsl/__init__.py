"""The static core, switches, types, IR, tracer, schedules and reference interpreter."""

import time

IMPORTED_AT = time.time()
"""This process read none of the compiler's files before then."""
