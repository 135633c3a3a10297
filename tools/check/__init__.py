"""`turnout check`: compiled variants on the checking simulator, against the reference interpreter."""
