"""Knows how GGUF files are named, and which of a folder's or a repository's files a tag such as Q4_K_M means."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from tokenloom.api.errors import ModelError
from tokenloom.storage import layout

PATTERNS = ("*.[gG][gG][uU][fF]", "*/*.[gG][gG][uU][fF]")
ENDING = re.compile(r"(?:-(?P<number>\d{5})-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)$", re.IGNORECASE)
USUAL_TAG = re.compile(r"(?<![a-z0-9])(?:[it]?q\d(?:_[a-z0-9]+)+|(?:b?f|fp)(?:16|32)|[a-z]{2}fp4\w*)", re.IGNORECASE)


def split_tag(name: str) -> tuple[str, str | None]:
    """Splits `PLACE:TAG`, where the place is a folder or a hub id. A path that exists has no tag."""
    place, _, tag = name.rpartition(":")
    return (place, tag) if place and not os.path.exists(os.path.expanduser(name)) else (name, None)  # noqa: PTH110, PTH111


def absolute(name: str) -> str:
    """Returns a model's name in a form that a change of the working directory does not affect."""
    place, _ = split_tag(name)
    return os.path.abspath(place) + name[len(place) :] if os.path.exists(place) else name  # noqa: PTH100, PTH110


def find_local(name: str) -> tuple[Path, str] | None:
    """Returns the folder and the first file of the GGUF model that a path means, or None if it means no such thing."""
    place, tag = split_tag(name)
    if (path := Path(place).expanduser()).is_dir():
        names = layout.find(path, PATTERNS)
        is_meant = tag is not None or (models_among(names) and not layout.weights_in(path))
        return (path, choose(place, names, tag)) if is_meant else None
    if path.is_file() and tag is None:
        return path.parent, parts_of(path.name)[0]
    if path.is_file():
        raise ModelError(f"{name}: {place} is a file, and only a folder or a hub id takes a tag")
    if ENDING.search(place) and (place.count("/") != 1 or path.parent.is_dir()):
        raise ModelError(f"File does not exist: {place}. A GGUF file on the hub is named as in REPO:Q4_K_M")
    return None


def parts_of(file: str) -> list[str]:
    """Returns the names of all the files of a model, in order, given one of them."""
    if not (ending := ENDING.search(file)) or not int(ending["count"] or 0):
        return [file]
    stem, numbers = file[: ending.start()], range(1, int(ending["count"]) + 1)
    return [f"{stem}-{number:05}-of-{ending['count']}{ending['suffix']}" for number in numbers]


def models_among(names: Iterable[str]) -> list[str]:
    """Returns the first file of each GGUF model. Where a model is there both whole and split, the whole one counts."""
    by_stem: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        if ENDING.search(name) and not _is_accessory(name):
            by_stem.setdefault(ENDING.sub("", name), parts_of(name)[0])
    return sorted(by_stem.values())


def choose(place: str, names: Iterable[str], tag: str | None) -> str:
    """Returns the first file of the one model that the tag means, or raises a ModelError that lists the choices."""
    if not (models := models_among(names)):
        raise ModelError(f"File does not exist: {place} has no GGUF file for the tag {tag!r}")
    if len(meant := models if tag is None else _tagged(models, tag)) == 1:
        return meant[0]
    choices = ", ".join(_shortest_tag(model, models) for model in meant or models)
    fault = "has several GGUF models" if meant else "has no GGUF model"
    with_tag = "" if tag is None else f" with the tag {tag!r}"
    raise ModelError(f"{place} {fault}{with_tag}. Name one as {place}:TAG, where TAG is one of: {choices}")


def _tagged(models: list[str], tag: str) -> list[str]:
    """Returns the models whose name is the tag, or else has it as whole words: Q4_K is not a tag of Q4_K_M."""
    words = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    named = [model for model in models if model.lower() == tag.lower()]
    return named or [model for model in models if tag and words.search(model)]


def _shortest_tag(model: str, models: list[str]) -> str:
    return next((tag for tag in USUAL_TAG.findall(model)[::-1] if _tagged(models, tag) == [model]), model)


def _is_accessory(name: str) -> bool:
    """Whether a file is a vision tower, or the statistics that a quantiser took."""
    file = Path(name).name.lower()
    return "mmproj" in file or ("imatrix" in file and not USUAL_TAG.search(file))
