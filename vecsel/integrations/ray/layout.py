"""Where shards are published: `shards.json`, the commit point, and a folder for each build."""

import contextlib
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
from pyarrow import fs
from xxhash import xxh3_64_intdigest

from vecsel.cache import cache_folder
from vecsel.checks import check_path
from vecsel.errors import FormatError, InputError, NotFoundError
from vecsel.store import disk
from vecsel.store.database import storage_errors

FORMAT_VERSION = 1
MANIFEST = "shards.json"
BUILD = re.compile(r"build-[0-9a-f]{16}")


def shard_of(id: str, shards: int) -> int:
    return xxh3_64_intdigest(id.encode(errors="surrogatepass")) % shards


@dataclass(frozen=True)
class Place:
    """A folder on a PyArrow file system."""

    files: fs.FileSystem
    path: str

    @classmethod
    def of(cls, path: str | os.PathLike[str], filesystem: Any) -> "Place":
        if filesystem is not None and not isinstance(filesystem, fs.LocalFileSystem):
            if not isinstance(filesystem, fs.FileSystem):
                filesystem = fs.PyFileSystem(fs.FSSpecHandler(filesystem))
            return cls(filesystem, os.fspath(path).rstrip("/"))
        if not isinstance(path, str) or "://" not in path:
            return cls(fs.LocalFileSystem(), check_path(path).as_posix())
        try:
            return cls(*fs.FileSystem.from_uri(path.rstrip("/")))
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot open {path}: {error}") from error

    def __truediv__(self, name: str) -> "Place":
        return Place(self.files, f"{self.path}/{name}")

    @property
    def is_local(self) -> bool:
        return isinstance(self.files, fs.LocalFileSystem)

    def list(self, *, recursive: bool = False) -> list[fs.FileInfo]:
        found = self.files.get_file_info(fs.FileSelector(self.path, True, recursive))
        return sorted(found, key=lambda info: info.path)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.files.delete_dir(self.path)

    def download(self, folder: Path) -> None:
        for info in self.list(recursive=True):
            below = Path(os.path.relpath(info.path, self.path))
            if info.is_file and ".." not in below.parts:
                (folder / below).parent.mkdir(parents=True, exist_ok=True)
                with (
                    self.files.open_input_stream(info.path) as source,
                    (folder / below).open("wb") as target,
                ):
                    shutil.copyfileobj(source, target, 1 << 24)

    def upload(self, folder: Path) -> None:
        """Replace this folder by a copy of a local one, durably."""
        self.remove()
        self.files.create_dir(self.path)
        for file in sorted(folder.rglob("*")):
            place = self / file.relative_to(folder).as_posix()
            if file.is_dir():
                self.files.create_dir(place.path)
                continue
            with file.open("rb") as source, self.files.open_output_stream(place.path) as target:
                shutil.copyfileobj(source, target, 1 << 24)
        if self.is_local:
            for path in (
                *Path(self.path).rglob("*"),
                Path(self.path),
                *Path(self.path).parents[:3],
            ):
                disk.sync(path)

    def on_this_machine(self) -> Path:
        """Return the folder itself, or else a copy in the cache, which is made once."""
        if self.is_local:
            return Path(self.path)
        copy = cache_folder().joinpath("shards", *self.path.split("/")[-2:])
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=copy.parent) as temporary:
                (whole := Path(temporary, "shard")).mkdir()
                self.download(whole)
                for path in whole.rglob("*"):
                    disk.sync(path)
                with contextlib.suppress(OSError):  # another actor has won
                    whole.rename(copy)
        return copy


@dataclass(frozen=True)
class Manifest:
    build: str
    checksums: list[int | None]  # for each shard, of its contents; None if it has no document

    def shard(self, root: Place, number: int) -> Place:
        return root / self.build / f"shard-{number:05}"

    def publish(self, root: Place) -> None:
        data = orjson.dumps({"vecsel_format": FORMAT_VERSION, **vars(self)})
        if root.is_local:
            with disk.replacing(Path(root.path, MANIFEST)) as temporary:
                temporary.write_bytes(data)
            return
        with root.files.open_output_stream(
            temporary_path := f"{root.path}/{self.build}/{MANIFEST}"
        ) as file:
            file.write(data)
        root.files.move(temporary_path, (root / MANIFEST).path)

    @classmethod
    def read(cls, root: Place) -> "Manifest":
        path = (root / MANIFEST).path
        with storage_errors(Path(path)):
            if not root.files.get_file_info(path).is_file:
                raise NotFoundError(f"there are no vecsel shards at {root.path}")
            with root.files.open_input_stream(path) as file:
                data = file.read(1 << 24)
        try:
            values = orjson.loads(data)
            if (version := values["vecsel_format"]) <= FORMAT_VERSION:
                if not BUILD.fullmatch(values["build"]) or not any(values["checksums"]):
                    raise ValueError
                return cls(values["build"], list(values["checksums"]))
        except (ValueError, TypeError, KeyError):
            raise FormatError(f"{path} is damaged; restore it, or build the shards again") from None
        raise FormatError(
            f"{path} has format version {version}, but this release reads {FORMAT_VERSION}; "
            "upgrade vecsel"
        )
