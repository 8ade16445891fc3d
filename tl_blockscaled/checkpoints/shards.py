"""Writes tensors as they come. They go to disk in small pieces, and pieces are joined into shards."""

import ctypes
import json
from pathlib import Path
from typing import Any

import torch

from .errors import first_line, require
from .files import INDEX, WEIGHTS
from .stored import DTYPES, join_files

SHARD_BYTES = 5_000_000_000

_PIECE_BYTES = 16_000_000


class Shards:
    def __init__(self, folder: Path, shard_bytes: float) -> None:
        self._save_file = require("safetensors.torch").save_file
        self._folder, self._limit = folder, shard_bytes
        self._shards: list[Path] = []
        self._shard_of: dict[str, int] = {}
        self._total_bytes = 0
        self._held: dict[str, torch.Tensor] = {}
        self._addresses: set[int] = set()
        self._held_bytes = 0
        self._start_shard()

    def add(self, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
        """Keeps these tensors in one shard, since some engines need a weight and its scales together."""
        for name, tensor in tensors.items():
            if name in self._shard_of:
                raise ValueError(f"two tensors would be saved as {name!r}; rename one")
            if tensor.dtype not in DTYPES or tensor.layout != torch.strided or tensor.is_meta:
                kind = f"{tensor.dtype}, {tensor.layout} on {tensor.device}"
                raise ValueError(f"safetensors cannot hold a tensor of {kind}")
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        if self._shard_bytes and self._shard_bytes + nbytes > self._limit:
            self._write_shard()
        for name, tensor in tensors.items():
            tensor = tensor.detach().cpu().contiguous()
            # safetensors refuses tensors that share memory.
            address = tensor.untyped_storage().data_ptr()
            self._held[name] = tensor.clone() if address in self._addresses else tensor
            self._addresses.add(address)
            self._shard_of[name] = len(self._shards)
        self._metadata |= metadata
        self._held_bytes += nbytes
        self._shard_bytes += nbytes
        self._total_bytes += nbytes
        if self._held_bytes > _PIECE_BYTES:
            self._write_piece()

    def finish(self, metadata: dict[str, str]) -> None:
        """`metadata` goes in the last shard."""
        self._metadata |= metadata
        self._write_shard()
        count = len(self._shards)
        if count == 1:
            self._shards[0].rename(self._folder / WEIGHTS)
            return
        names = [f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)]
        for shard, name in zip(self._shards, names, strict=True):
            shard.rename(self._folder / name)
        shards = {name: names[shard] for name, shard in self._shard_of.items()}
        write_json(
            self._folder / INDEX, {"metadata": {"total_size": self._total_bytes}, "weight_map": shards}
        )

    def _start_shard(self) -> None:
        self._pieces: list[Path] = []
        self._shard_bytes = 0
        self._metadata = {"format": "pt"}

    def _write_piece(self) -> None:
        self._pieces.append(piece := self._folder / f"{len(self._pieces)}.piece")
        try:
            self._save_file(self._held, piece)
        except require("safetensors").SafetensorError as error:
            raise OSError(f"cannot write {str(piece)!r}: {first_line(error)}") from None
        self._held, self._addresses, self._held_bytes = {}, set(), 0
        # glibc keeps what is freed between small, lasting allocations, and that grows with the model.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def _write_shard(self) -> None:
        if self._held:
            self._write_piece()
        self._shards.append(shard := self._folder / f"{len(self._shards)}.shard")
        join_files(self._pieces, shard, self._metadata)
        for piece in self._pieces:
            piece.unlink()
        self._start_shard()


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
