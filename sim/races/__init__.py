"""The race detector of a checked launch: vector clocks, and a record of who last touched each byte."""
