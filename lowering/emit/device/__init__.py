"""The functions that emitted code calls, in the CuTe DSL. They run while CuTe traces, and leave instructions behind.

Turnout never imports these modules. `emit/prelude.py` reads them as text, and copies into each emitted file the
definitions that it uses, so that the file stands alone. A name must therefore be defined only once among all of them.
"""
