"""Runs a C or C++ program with no card: its calls of the driver come here, and its launches run on the simulator.

python -m driver.remote --library DIR             writes DIR/libcuda.so.1, to link the program to
python -m driver.remote --bundle DIR -- PROGRAM   runs it, with the PTX of the bundles that it was exported from
"""

import argparse
import ctypes
import os
import socket
import struct
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from cuda.bindings.driver import CUresult
from driver import library
from driver.model import SHARED_LIMITS, Driver

HEAD, ARGUMENT = struct.Struct("<64sQQ"), struct.Struct("<QQQ")
SLOT_BYTES = 128


def build(folder):
    return library.build(folder, Path(__file__).with_name("remote.c"))


class Server:
    """Device memory is this process's, so the program cannot touch it, just as with a card."""

    def __init__(self, driver):
        self.driver = driver
        self.stacks = defaultdict(list)  # of contexts, for each of the program's threads

    def serve(self, channel):
        while head := channel.read(HEAD.size):
            name, thread, count = HEAD.unpack(head)
            values, buffers, written = [], [], []
            for _ in range(count):
                value, size, is_written = ARGUMENT.unpack(channel.read(ARGUMENT.size))
                buffers.append(ctypes.create_string_buffer(b"" if is_written else channel.read(size), size))
                values.append(ctypes.addressof(buffers[-1]) if size else value)
                written += buffers[-1:] if is_written else []
            self.driver.contexts.stack = self.stacks[thread]
            status = self.call(name.rstrip(b"\0").decode(), values)
            channel.write(struct.pack("<i", status) + b"".join(buffer.raw for buffer in written))
            channel.flush()

    def call(self, name, values):
        if name not in library.SIGNATURES:
            return getattr(self, name)(*values) or 0
        return self.driver(name, *map(_as_argument, library.SIGNATURES[name], values))

    def name_of_error(self, status, text):
        name = CUresult(status).name.encode()
        ctypes.memmove(text, name, len(name))

    def parameter_sizes(self, function, sizes):
        found = bytes(self.driver.objects[function].parameter_sizes)
        ctypes.memmove(sizes, found, len(found))

    def launch(self, config, function, slots, count, attributes):
        pointer = ctypes.cast(attributes, ctypes.POINTER(library.LaunchAttribute))
        library.LaunchConfig.from_address(config).attributes = pointer
        table = (ctypes.c_void_p * count)(*range(slots, slots + count * SLOT_BYTES, SLOT_BYTES))
        return self.call("cuLaunchKernelEx", [config, function, ctypes.addressof(table), 0])


def _as_argument(kind, value):
    """As ctypes would hand it to a callback."""
    if kind is ctypes.c_char_p:
        return ctypes.string_at(value)
    return ctypes.cast(value, kind) if hasattr(kind, "contents") else kind(value).value


def run(command, driver, **options):
    """Gives the program's exit status, or raises what made one of its launches fail. `options` are for `Popen`."""
    ours, theirs = socket.socketpair()
    with tempfile.TemporaryDirectory() as folder, ours, ours.makefile("rwb") as channel:
        with theirs:
            build(Path(folder))
            folders = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
            environment = os.environ | {"LD_LIBRARY_PATH": folders, "TURNOUT_TEST_DRIVER": str(theirs.fileno())}
            program = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], **options)
        with program:
            Server(driver).serve(channel)
    if driver.faults:
        raise driver.faults[0]
    return program.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--library", type=Path, metavar="DIR")
    parser.add_argument("--bundle", type=Path, action="append", metavar="DIR")
    parser.add_argument("--capability", type=int, default=90, choices=SHARED_LIMITS, help="by default 90, an H100")
    parser.add_argument("command", nargs="*", metavar="PROGRAM")
    arguments = parser.parse_args()
    if arguments.library:
        arguments.library.mkdir(parents=True, exist_ok=True)
        print(build(arguments.library.absolute()))
        return 0
    if not (arguments.bundle and arguments.command):
        parser.error("give --library, or else --bundle and a program")
    for folder in arguments.bundle:
        if not (folder / "manifest.json").is_file():
            parser.error(f"{folder} is not a bundle")
    try:
        return run(arguments.command, Driver([arguments.capability], arguments.bundle))
    except OSError as error:
        parser.error(f"cannot run {arguments.command[0]}: {error.strerror}")


if __name__ == "__main__":
    sys.exit(main())
