"""Runs a few work items on the simulator, and scales what their instructions did to the whole launch."""
