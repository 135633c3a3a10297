"""From a lowered launch to CuTe DSL source: flat code, one function for each role."""
