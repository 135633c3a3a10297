"""`turnout tune`: other schedules for a kernel, built anywhere and timed on a card."""
