"""A folder that stands in for Hugging Face, with a cache of links like the real one."""

from fnmatch import fnmatch

import huggingface_hub
import pytest


class Hub:
    def __init__(self, root):
        self.folder, self._cache, self.downloaded = root / "hub", root / "cache", set()

    def download(self, model, revision, allow_patterns, ignore_patterns):
        if not (self.folder / model).is_dir():
            raise LookupError(f"404 for {model}\nmore detail")
        (snapshot := self._cache / model / "snapshots" / "main").mkdir(parents=True, exist_ok=True)
        for file in (self.folder / model).iterdir():
            if (
                any(fnmatch(file.name, each) for each in allow_patterns)
                and not (snapshot / file.name).exists()
            ):
                (snapshot / file.name).symlink_to(file)
                self.downloaded.add(file.name)
        return str(snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    monkeypatch.chdir(tmp_path)
    return hub
