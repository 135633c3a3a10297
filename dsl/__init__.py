"""The static core, switches, types, IR, tracer, schedules and reference interpreter."""
