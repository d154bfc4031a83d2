"""`foveal models`, `pull` and `rm`, on the hub's cache, which other programs share."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from foveal import _native
from foveal._cli import options
from foveal._cli.display import note, readable_bytes
from foveal._gguf_names import is_whole, models_among, pick, type_in_name
from foveal._hub import is_complete, pull_model

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo


@dataclass(frozen=True)
class _Download:
    name: str
    files: "list[CachedFileInfo]"

    def size(self) -> int:
        return sum({file.blob_path: file.size_on_disk for file in self.files}.values())


def models(as_json: options.AsJson = False) -> None:
    """List the models that have been downloaded, by the names that run them."""
    found = [each for repository in _repositories() for each in _downloads(repository)]
    if as_json:
        print(json.dumps([{"name": each.name, "bytes": each.size()} for each in found], indent=2))
        return
    width = max((len(each.name) for each in found), default=0)
    for each in found:
        print(f"{each.name:{width}}  {readable_bytes(each.size()):>9}")
    if not found:
        note("no model has been downloaded; `foveal pull NAME` gets one")


def pull(model: Annotated[str, Argument(help="A hub name, NAME:Q4_K_M, or a hub URL.")]) -> None:
    """Download a model, unless it is here, and print its path."""
    print(pull_model(model))


def rm(model: Annotated[str, Argument(help="As `foveal models` lists it.")]) -> None:
    """Delete a download from the hub's cache. It never deletes a path."""
    name, _, tag = model.partition(":")
    repository = next((each for each in _repositories() if each.repo_id == name), None)
    if repository is None:
        raise FileNotFoundError(f"{model} is not among the downloads; `foveal models` lists them")
    files, folder = _files(repository), repository.repo_path.resolve()
    if tag:
        parts = pick(name, files, tag)
    elif not (parts := [path for path in files if not path.endswith(".gguf")]):
        parts = pick(name, files, "")  # if there is only one
    if not models_among(files.keys() - parts):  # which were all that an mmproj file served
        parts += [path for path in files.keys() - parts if "mmproj" in path.lower()]
    doomed = _Download(model, [file for part in parts for file in files[part]])
    kept = {file.blob_path for path in files.keys() - parts for file in files[path]}
    for file in doomed.files:
        file.file_path.unlink()
        # A link may lead out of the repository, to a file that others use.
        if file.blob_path not in kept and file.blob_path.is_relative_to(folder):
            file.blob_path.unlink(missing_ok=True)
    if not kept:
        shutil.rmtree(folder)
    note(f"deleted {model}, {readable_bytes(doomed.size())}")


def _repositories() -> "list[CachedRepoInfo]":
    from huggingface_hub import errors, scan_cache_dir

    try:
        own = [each for each in scan_cache_dir().repos if each.repo_type == "model"]
    except errors.CacheNotFound:
        return []
    return sorted(own, key=lambda each: each.repo_id.lower())


def _files(repository: "CachedRepoInfo") -> "dict[str, list[CachedFileInfo]]":
    """By their paths in the repository, from all its revisions."""
    found: dict[str, list[CachedFileInfo]] = {}
    for revision in repository.revisions:
        for file in revision.files:
            path = file.file_path.relative_to(revision.snapshot_path).as_posix()
            found.setdefault(path, []).append(file)
    return found


def _downloads(repository: "CachedRepoInfo") -> Iterator[_Download]:
    name, files = repository.repo_id, _files(repository)
    if any(_runs(revision.snapshot_path) for revision in repository.revisions):
        own = (file for path in files if not path.endswith(".gguf") for file in files[path])
        yield _Download(name, list(own))
    for stem, parts in models_among(files).items():
        if is_whole(parts):
            tag = stem
            with contextlib.suppress(ValueError, FileNotFoundError):
                short = type_in_name(Path(parts[0]))
                tag = short if short and pick(name, files, short) == parts else stem
            yield _Download(f"{name}:{tag}", [file for part in parts for file in files[part]])


def _runs(folder: Path) -> bool:
    try:
        _native.check_architecture(folder / "config.json")
        return is_complete(folder)
    except (ValueError, TypeError, OSError, RuntimeError):
        return False
