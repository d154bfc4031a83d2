"""Whether a model has the files with which to see."""

from pathlib import Path

from foveal._files import read_json
from foveal._gguf_names import mmproj_folders, pick_mmproj

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def find_mmproj(model: Path) -> Path | None:
    if model.is_dir():
        return None
    folders = mmproj_folders(model.absolute())
    return pick_mmproj(model, [file for folder in folders for file in folder.glob("*.gguf")])


def has_tower(model: Path) -> bool:
    """By the names of its files and its config, so the tower may yet be refused."""
    if not model.is_dir():
        return find_mmproj(model) is not None
    config = read_json(model / "config.json")
    if not config.get("vision_config"):
        return False
    from foveal._images.processors import PROCESSORS

    return config.get("model_type") in PROCESSORS
