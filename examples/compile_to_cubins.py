"""Compile a kernel to cubins for three architectures, then run it from the bundle with no compiler loaded.

python compile_to_cubins.py [DIR]
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

import turnout as tn


def main(folder: Path) -> None:
    target = f"{Path(__file__).with_name('transpose.py')}:transpose"
    subprocess.run(
        [sys.executable, "-m", "turnout", "compile", target, "-o", folder, "--only", "dtype=f16"], check=True
    )
    for cubin in sorted(folder.glob("transpose-*.cubin")):
        print(f"{cubin.name}: {cubin.stat().st_size:,} bytes")

    transpose = tn.open_bundle(folder)["transpose"]
    x = np.arange(24 * 80).reshape(24, 80).astype(np.float16)
    y = np.empty((80, 24), np.float16)
    transpose(x, y)
    np.testing.assert_array_equal(y, x.T)
    print(f"ran from the bundle; compiler loaded: {'turnout.lowering' in sys.modules}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/transpose"))
