"""Reads recipes: YAML files of the settings that `captioner train` also takes as flags."""

from pathlib import Path
from typing import Any

import yaml

RECIPE_VERSION = 1
_FOLDER = Path(__file__).parent / "recipes"


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def read_recipe(name: str) -> dict[str, Any]:
    path = _FOLDER / f"{name}.yaml" if name in recipe_names() else Path(name)
    if not path.is_file():
        known = ", ".join(recipe_names())
        raise ValueError(f"There is no recipe {name}. Give a YAML file, an architecture, or one of {known}.")
    try:
        recipe = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"The recipe {path} is not valid YAML: {error}") from error
    if not isinstance(recipe, dict):
        raise ValueError(f"The recipe {path} must hold settings, one to a line, such as `xe_epochs: 10`.")
    version = recipe.pop("version", RECIPE_VERSION)
    if str(version) != str(RECIPE_VERSION):
        raise ValueError(
            f"The recipe {path} has version {version}, but this captioner reads {RECIPE_VERSION}. Upgrade it."
        )
    return _with_underscores(recipe)


def _with_underscores(settings: dict[Any, Any]) -> dict[str, Any]:
    return {
        str(name).replace("-", "_"): {str(k).replace("-", "_"): v for k, v in value.items()}
        if isinstance(value, dict)
        else value
        for name, value in settings.items()
    }
