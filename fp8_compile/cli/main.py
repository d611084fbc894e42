"""Convert a checkpoint to FP8, or check the kernels on this machine's GPU."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fp8_compile import __version__
from fp8_compile.check import runner
from fp8_compile.cli.options_file import read_options
from fp8_compile.config.recipes import RECIPES
from fp8_compile.model.quantize_report import size_text
from fp8_compile.tools.convert import convert

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["check"]:
        return runner.main(arguments[1:], "fp8-compile check")
    given = _parser().parse_args(arguments)
    try:
        # Shown at once, a warning would be lost in the progress bar's line.
        with warnings.catch_warnings(record=True) as caught:
            _convert(given)
    except KeyboardInterrupt:
        _say("error", f"The run was stopped, and {given.out} holds no part of it.")
        return _INTERRUPTED
    except ModuleNotFoundError as error:
        _say("error", f"{error}. Install it, or install fp8_compile with its extra [convert].")
        return 1
    # The libraries raise errors of many kinds for a config or a name that they cannot read.
    except Exception as error:
        if given.traceback:
            raise
        is_worded = isinstance(error, ValueError | OSError)
        _say("error", error if is_worded else f"{type(error).__name__}: {error}")
        return 1
    for warning in caught:
        _say("warning", warning.message)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fp8-compile", description=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "turn a transformers or diffusers checkpoint into an FP8 one, with no GPU"
    add = commands.add_parser("convert", help=summary, description=summary).add_argument
    add("source", metavar="SOURCE", help="a folder, or a model's name on the Hugging Face hub")
    add("out", metavar="OUT", help="a new or empty folder")
    add("--recipe", metavar="NAME", help=f"one of {', '.join(RECIPES)} (default: rowwise)")
    add("--options", metavar="FILE", help="quantize_'s options in JSON or YAML; --recipe wins")
    add("--subfolder", default="", help="the model's folder in SOURCE, as in a pipeline")
    add("--revision", help="a branch, a tag or a commit on the hub")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    add("--traceback", action="store_true", help="show where an error was raised")
    commands.add_parser("check", help="check the kernels on this machine's GPU")
    return parser


def _convert(given: argparse.Namespace) -> None:
    options: dict[str, Any] = {}
    if given.options is not None:
        options = read_options(Path(given.options).expanduser())
    if given.recipe is not None:
        options["recipe"] = given.recipe
    result = convert(
        given.source,
        given.out,
        options,
        subfolder=given.subfolder,
        revision=given.revision,
        trust_remote_code=given.trust_remote_code,
    )
    print(result.report)
    if result.left_out:
        print(f"Other forms of the weights were not copied: {', '.join(result.left_out)}.")
    if result.bytes_in_extras:
        extras = size_text(result.bytes_in_extras)
        print(
            "compressed-tensors has no FP8 layout for some of these weights, so they are also "
            f"written in float for other readers. In FP8 they take {extras}."
        )
    before, after = size_text(result.bytes_before), size_text(result.bytes_after)
    print(f"Wrote {given.out}. The weights' files took {before} before, and take {after} now.")


def _say(kind: str, message: object) -> None:
    print(f"fp8-compile: {kind}: {' '.join(str(message).split())}", file=sys.stderr)
