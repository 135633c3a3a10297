"""Finds the innermost matrix loops of a cubin, and counts their SASS instructions."""

import os
import re
import subprocess
from collections import Counter
from importlib.metadata import files


def _program(package, name):
    return next(file.locate() for file in files(package) if file.name == name)


def main_loops(cubin):
    """Each loop's opcodes, with the modifiers of its matrix instructions."""
    environment = os.environ | {"NVDISASM_PATH": str(_program("nvidia-cuda-nvdisasm", "nvdisasm").parent)}
    command = [_program("nvidia-cuda-cuobjdump", "cuobjdump"), "-sass", cubin]
    sass = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", sass)}
    end = max(at for at, text in code.items() if text.startswith("EXIT"))  # Cold paths follow the last exit.
    jumps = [(int(m[1], 16), at) for at, text in code.items() if at < end and (m := re.match(r"BRA.* 0x(\w+)", text))]
    spans = [(low, high) for low, high in jumps if any("MMA" in code[at] for at in range(low, high, 16))]
    inner = [s for s in spans if not any(t != s and s[0] <= t[0] and t[1] <= s[1] for t in spans)]
    merged = []
    for low, high in sorted(inner):  # A rotated loop has two overlapping back edges.
        if merged and low <= merged[-1][1]:
            merged[-1][1] = high
        else:
            merged.append([low, high])
    opcodes = {at: re.match(r"\w*MMA\S*|\w+", text)[0] for at, text in code.items()}
    return [Counter(opcodes[at] for at in range(low, high + 16, 16)) for low, high in merged]
