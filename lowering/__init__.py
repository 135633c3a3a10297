"""From a traced kernel to CuTe DSL source, and from that to cubins."""
