"""Which of a folder's or a repository's GGUF files a tag such as Q4_K_M means."""

import re
from collections.abc import Iterable
from pathlib import Path

_NAME = re.compile(r"(.*?)(?:-\d{5}-of-(\d{5}))?\.gguf", re.IGNORECASE | re.DOTALL)
# Vision towers, importance matrices and draft models, which are published beside the model.
_COMPANION = re.compile(
    r"mmproj|imatrix$|(^|/)(mtp|draft|eagle3?|dflash|dspark)[-_./]", re.IGNORECASE
)
_TYPE = re.compile(
    r"(?<![^-._])((UD-)?([IT]?Q\d(_[0-9A-Z]{1,3})+|B?F16|F32|MXFP4(_MOE)?|NVFP4))(?![^-.])",
    re.IGNORECASE,
)


def type_in_name(path: Path) -> str | None:
    """Such as Q4_K_M. A file holds a mix of types, which its tensors do not name."""
    found = list(_TYPE.finditer(path.name)) if path.suffix.lower() == ".gguf" else []
    return found[-1][1].upper() if found else None


def files_in(folder: Path, pattern: str = "**/*.gguf") -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.glob(pattern)]


def is_whole(parts: list[str]) -> bool:
    found = _NAME.fullmatch(parts[0])
    return found is not None and len(parts) == int(found[2] or 1)


def pick(source: str, files: Iterable[str], tag: str) -> list[str]:
    """The parts of the one model that `tag` names: by its file, or by words of that."""
    files = list(files)
    models = _models(files)
    wanted = (named[1] if (named := _NAME.fullmatch(tag)) else tag).lower()
    main = list(models_among(files))
    # Q4_K is no part of Q4_K_M, nor F16 of BF16.
    within = re.compile(rf"(^|[-._/]){re.escape(wanted)}($|[-./])", re.IGNORECASE)
    matches = (
        [stem for stem in models if stem.lower() == wanted]
        or [stem for stem in models if stem.lower().endswith(f"/{wanted}")]
        or (_plainest([stem for stem in main if within.search(stem)]) if tag else main)
    )
    if not matches:
        listed = ", ".join(main) or "none at all"
        raise FileNotFoundError(f"{source} has no GGUF file for {tag!r}; it has {listed}")
    if len(matches) > 1:
        raise ValueError(f"{source} has several GGUF files, so name one: {', '.join(matches)}")
    return models[matches[0]]


def mmproj_folders(model: Path) -> list[Path]:
    """A model in many parts has a folder named for its type, and its mmproj lies beside that."""
    return [model.parent, *[model.parent.parent] * bool(_TYPE.search(model.parent.name))]


def pick_mmproj(model: Path, files: Iterable[Path]) -> Path | None:
    """The one whose name says most of the model's, and nothing else but its own type."""

    def words(path: Path) -> set[str]:
        return set(re.findall("[a-z0-9]+", _TYPE.sub("", path.stem).lower())) - {"mmproj", "model"}

    def rank(path: Path) -> tuple[int, int, bool, Path]:
        types, own = [type_in_name(model), "BF16", "F16", "F32"], type_in_name(path)
        place = types.index(own) if own in types else len(types)
        return -len(words(path)), place, path.parent != model.parent, path

    towers = (path for path in files if "mmproj" in path.name.lower() and path.suffix == ".gguf")
    return min((path for path in towers if words(path) <= words(model)), key=rank, default=None)


def models_among(files: Iterable[str]) -> dict[str, list[str]]:
    """The parts of each, by its stem, without companions."""
    return {stem: parts for stem, parts in _models(files).items() if not _COMPANION.search(stem)}


def _models(files: Iterable[str]) -> dict[str, list[str]]:
    """By their stems. Of one that is there in several forms, a whole one in the fewest parts."""
    forms: dict[str, dict[str | None, list[str]]] = {}
    for found in filter(None, map(_NAME.fullmatch, sorted(files))):
        forms.setdefault(found[1], {}).setdefault(found[2], []).append(found[0])
    return {
        stem: min(own.values(), key=lambda parts: (not is_whole(parts), len(parts)))
        for stem, own in forms.items()
    }


def _plainest(stems: list[str]) -> list[str]:
    """Leaves out any that only adds words to another, as UD-Q4_K_M does to Q4_K_M."""
    words = {stem: set(re.split("[-./]", stem.lower())) for stem in stems}
    return [stem for stem in stems if not any(other < words[stem] for other in words.values())]
