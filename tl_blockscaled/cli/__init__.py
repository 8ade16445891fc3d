"""The `tl-blockscaled` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence

from . import bench, build, cache, convert, demo, inspect, lower, quantize, selftest, setup_builder

__all__ = ["main"]

_COMMANDS = {
    "quantize": quantize,
    "convert": convert,
    "inspect": inspect,
    "lower": lower,
    "bench": bench,
    "build": build,
    "cache": cache,
    "setup-builder": setup_builder,
    "selftest": selftest,
    "demo": demo,
}
_EXPECTED_ERRORS = (ImportError, OSError, RuntimeError, TypeError, ValueError)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and returns its exit status."""
    parser = argparse.ArgumentParser("tl-blockscaled", description="Block-scaled quantizers and GEMMs.")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    if argv is None and not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    prefix = f"{parser.prog} {arguments.command}:"
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                prefix, "warning:", message, file=sys.stderr
            )
            _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if arguments.traceback:
            raise
        message = str(error) if isinstance(error, _EXPECTED_ERRORS) else f"{error!r}; --traceback shows where"
        print(prefix, message, file=sys.stderr)
        if getattr(arguments, "json", False):
            print(json.dumps({"error": message}))
        return 1
    return 0
