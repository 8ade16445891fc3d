"""A bundle is a folder of entries that is only read. Its manifest serves to explain a miss."""

import json
import os
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .recipe import SOURCE
from .target import Target

VARIABLE = "TL_BLOCKSCALED_KERNELS"
MANIFEST, TUNING = "bundle.json", "tuning.json"


def bundles() -> list[Path]:
    folders = [Path(each).expanduser() for each in os.environ.get(VARIABLE, "").split(os.pathsep) if each]
    for folder in folders:
        if not folder.is_dir():
            raise FileNotFoundError(
                f"{VARIABLE} names {str(folder)!r}, which is no folder; name one that `tl-blockscaled build` "
                "wrote, or unset it"
            )
    return folders


def write_manifest(folder: Path, targets: Iterable[Target]) -> None:
    old, ours = _manifest(folder), {"source": SOURCE, "processor": platform.machine()}
    kept = old["gpus"] if ours.items() <= old.items() else []
    manifest = ours | {"gpus": sorted({*kept, *map(str, targets)})}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def why_unsuited(folder: Path, target: Target) -> str | None:
    """Says why none of the bundle's entries could serve this target in this process, if so."""
    if not (manifest := _manifest(folder)):
        return None
    if manifest["source"] != SOURCE:
        return f"The bundle {folder} was built from another release or edit of tl_blockscaled."
    if manifest["processor"] != platform.machine():
        return f"The bundle {folder} was built on {manifest['processor']}, and this is {platform.machine()}."
    if str(target) not in manifest["gpus"]:
        return f"The bundle {folder} is for {' and '.join(manifest['gpus'])}."
    return None


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        found = json.loads((folder / MANIFEST).read_bytes())
        return {
            "source": found["source"],
            "processor": found["processor"],
            "gpus": [*map(str, found["gpus"])],
        }
    except (OSError, KeyError, TypeError, ValueError):
        return {}
