"""A kit's `run` command. It exits with 1 for a fault or an unfinished stage, and with 2 if it cannot start."""

import argparse
import json
import sys
import tempfile
import zipfile
from pathlib import Path

from turnout.dsl.errors import Error
from turnout.tools.card_kit import report
from turnout.tools.card_kit.results import REPORT
from turnout.tools.card_kit.runner import Runner
from turnout.tools.card_kit.stages import STAGES, stages_to_run

INNER_ARCHIVE = "all.zip"  # The full kit's archive holds only this one.
CAPABILITIES = {"8.0": 80, "8.6": 86, "8.7": 87, "8.9": 89, "9.0": 90, "10.0": 100, "12.0": 120}


def _arguments() -> argparse.Namespace:
    stages = "\n".join(f"  {name:<10} {stage.summary}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        prog="run",
        description="Tests and times Turnout on this machine's first card, and writes a report.",
        epilog=f"stages:\n{stages}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", type=str.lower, help="by default all, in order")
    parser.add_argument("-o", "--output", metavar="DIR", help="for the results; by default `results` in the kit")
    parser.add_argument("--rehearse", action="store_true", help="on the simulator, at small sizes, into `rehearsal`")
    parser.add_argument("--capability", choices=CAPABILITIES, help="of the rehearsal's card; by default 9.0")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; there are {', '.join(STAGES)}")
    if arguments.capability and not arguments.rehearse:
        parser.error("--capability goes with --rehearse; a real card has its own")
    return arguments


def unpack(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as packed:
            packed.extractall(folder)
        if (inner := folder / INNER_ARCHIVE).exists():
            with zipfile.ZipFile(inner) as packed:
                packed.extractall(folder)
            inner.unlink()
    except OSError:
        raise
    except RuntimeError as error:  # This Python was built without the decoder.
        raise Error(f"{sys.executable} cannot unpack {archive}: {error}") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise Error(f"{archive} is damaged ({error}); copy the kit again") from None


def main(kit_folder: str) -> int:
    arguments, kit = _arguments(), Path(kit_folder)
    rehearsed = CAPABILITIES[arguments.capability or "9.0"] if arguments.rehearse else 0
    output = Path(arguments.output or kit / ("rehearsal" if rehearsed else "results")).expanduser().absolute()
    try:
        description = json.loads((kit / "kit.json").read_bytes())
        names = stages_to_run(arguments.stages, description["quick"])
        with tempfile.TemporaryDirectory() as unpacked:
            unpack(kit / "bundles.zip", Path(unpacked))
            runner = Runner(kit, description, Path(unpacked), output, rehearsed)
            for name in names:
                runner.run_stage(name, STAGES[name])
    except (Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"\nInterrupted. What has run is in {output}, and the same command goes on from there.", file=sys.stderr)
        return 130
    print("", *report.summary(runner.results), f"\nThe report is {output / REPORT}", sep="\n")
    stages = [runner.results.stages[name] for name in names]
    return int(any(stage.faults or not stage.finished for stage in stages))
