"""Writes tensors as they come, holding no more than one shard of them."""

import json
from pathlib import Path
from typing import Any

import torch

from .errors import first_line, require
from .files import INDEX, WEIGHTS
from .stored import DTYPES, join_files

SHARD_BYTES = 200_000_000


class Shards:
    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._total_bytes = 0
        self._save_file = require("safetensors.torch").save_file
        self._folder, self._limit = folder, shard_bytes
        self._pieces: list[Path] = []
        self._piece_of: dict[str, int] = {}
        self._all_metadata = {"format": "pt"}
        self._start_piece()

    def add(self, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
        """These stay together, as some engines need a weight and its scales in one shard."""
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        if self._held and self._held_bytes + nbytes > self._limit:
            self._write_piece()
        for name, tensor in tensors.items():
            if name in self._piece_of:
                raise ValueError(f"two tensors would be saved as {name!r}; rename one")
            if tensor.dtype not in DTYPES or tensor.layout != torch.strided or tensor.is_meta:
                raise ValueError(
                    f"safetensors cannot hold a {tensor.dtype}, {tensor.layout} on {tensor.device}"
                )
            tensor = tensor.detach().cpu().contiguous()
            # safetensors refuses tensors that share memory.
            address = tensor.untyped_storage().data_ptr()
            self._held[name] = tensor.clone() if address in self._addresses else tensor
            self._addresses.add(address)
            self._piece_of[name] = len(self._pieces)
        self._metadata |= metadata
        self._all_metadata |= metadata
        self._held_bytes += nbytes
        self._total_bytes += nbytes

    def finish_as_shards(self) -> None:
        self._write_piece()
        count = len(self._pieces)
        names = (
            [f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)]
            if count > 1
            else [WEIGHTS]
        )
        for piece, name in zip(self._pieces, names, strict=True):
            piece.rename(self._folder / name)
        if count > 1:
            shards = {name: names[piece] for name, piece in self._piece_of.items()}
            write_json(
                self._folder / INDEX, {"metadata": {"total_size": self._total_bytes}, "weight_map": shards}
            )

    def finish_as_one_file(self, metadata: dict[str, str]) -> None:
        self._write_piece()
        join_files(self._pieces, self._folder / WEIGHTS, self._all_metadata | metadata)
        for piece in self._pieces:
            piece.unlink()

    def _start_piece(self) -> None:
        self._held: dict[str, torch.Tensor] = {}
        self._held_bytes = 0
        self._addresses: set[int] = set()
        self._metadata = {"format": "pt"}

    def _write_piece(self) -> None:
        piece = self._folder / f"{len(self._pieces)}.piece"
        try:
            self._save_file(self._held, piece, self._metadata)
        except require("safetensors").SafetensorError as error:
            raise OSError(f"cannot write {str(piece)!r}: {first_line(error)}") from None
        # The library writes through a temporary file, which only its owner may read.
        piece.chmod(self._folder.stat().st_mode & 0o666)
        self._pieces.append(piece)
        self._start_piece()


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
