"""Compares two commits: what each chooses and generates for the public calls of maint/replay_calls.py.

    maint/replay OLD [NEW] [--only TEXT] [--keep FOLDER]

Without NEW it takes the working tree. Where source differs it compares SASS or AMD's assembly. It needs no
GPU, and exits with 1 if any choice or any instruction differs.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]

Record = dict[str, Any]
"""For one call: the "choice" that `explain` names, and the source and assembly of its "kernels"."""

_SASS = re.compile(r"^\s*/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", re.MULTILINE)
_AMD = re.compile(r"^\t([a-z]\w+_\w+[^;\n]*?)\s*(?:;.*)?$", re.MULTILINE)


def record(commit: str | None, only: str) -> dict[str, Record]:
    """Makes today's list of calls with that commit's package, in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        if commit is not None:
            archive = subprocess.check_output(["git", "archive", commit, "tl_blockscaled"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        output = Path(folder, "record.json")
        environment = {
            "PYTHONPATH": str(ROOT) if commit is None else folder,
            "TL_BLOCKSCALED_TUNING": str(Path(folder, "no_tuning.json")),
        }
        command = [sys.executable, str(ROOT / "maint" / "replay_calls.py"), str(output), only]
        subprocess.run(command, env=os.environ | environment, check=True)
        return json.loads(output.read_text(encoding="utf-8"))


def instructions(assembly: str) -> list[str]:
    """Without addresses, encodings, comments or the names of functions."""
    return _SASS.findall(assembly) or _AMD.findall(assembly)


def difference(old: Record, new: Record) -> str | None:
    if old["choice"] != new["choice"]:
        return f"chose {old['choice']}, and now {new['choice']}"
    if len(old["kernels"]) != len(new["kernels"]):
        return f"built {len(old['kernels'])} kernels, and now {len(new['kernels'])}"
    before, after = (_instructions_of(each) for each in (old, new))
    if before == after:
        return None
    counts = _opcodes(after)
    counts.subtract(_opcodes(before))
    largest = sorted(counts.items(), key=lambda item: -abs(item[1]))[:6]
    changes = ", ".join(f"{opcode} {count:+}" for opcode, count in largest if count)
    return f"{len(before)} instructions, and now {len(after)} ({changes or 'with other operands or order'})"


def compare(old: dict[str, Record], new: dict[str, Record]) -> tuple[list[str], str]:
    """A line for each call that differs, and a summary."""
    lines = [f"{name}: {found}" for name in old if (found := difference(old[name], new[name]))]
    same = sum(old[name] == new[name] for name in old)
    rewritten = len(old) - same - len(lines)
    return lines, f"{same} calls are the same, {rewritten} differ only in source, and {len(lines)} differ."


def _instructions_of(record: Record) -> list[str]:
    return [line for kernel in record["kernels"] for line in instructions(kernel["assembly"])]


def _opcodes(lines: list[str]) -> Counter[str]:
    return Counter(re.sub(r"^@\S+\s+", "", line).split()[0].split(".")[0] for line in lines)


def _keep(folder: Path, records: dict[str, Record]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, each in records.items():
        if each["kernels"]:
            stem = re.sub(r"\W+", "_", name)
            (folder / f"{stem}.cu").write_text("".join(kernel["source"] for kernel in each["kernels"]))
            (folder / f"{stem}.s").write_text("\n".join(_instructions_of(each)) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        "maint/replay", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another (default: the working tree)")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="make only the calls with this in their name"
    )
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="write source and assembly there, to diff"
    )
    args = parser.parse_args()
    try:
        with ThreadPoolExecutor() as pool:
            old, new = pool.map(lambda commit: record(commit, args.only), (args.old, args.new))
    except subprocess.CalledProcessError as error:
        parser.exit(2, f"maint/replay: `{' '.join(error.cmd[:3])}` failed, as it says above\n")
    if not old:
        parser.error(f"no call has {args.only!r} in its name; see maint/replay_calls.py")
    if args.keep:
        _keep(args.keep / "old", old)
        _keep(args.keep / "new", new)
    lines, summary = compare(old, new)
    print(*lines, summary, sep="\n")
    sys.exit(bool(lines))


if __name__ == "__main__":
    main()
