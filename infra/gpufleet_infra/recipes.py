"""What each bundle holds, read from the `bundle.toml` and `bundle.txt` in its folder.

A cloud's folder is its package. The other bundles have theirs under `pins/`.
"""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from gpufleet import clouds

_SYNC_SERVICES = ("events", "s3", "secretsmanager", "sqs", "sts")


@dataclass(frozen=True)
class Recipe:
    pins: Path
    aws_services: list[str]
    """The service models that botocore keeps. A cloud lists only those beyond what every sync calls."""
    subfolders: dict[str, list[str]]
    """In each of these folders, the only subfolders to keep. Files directly in it stay."""

    @property
    def kept(self) -> dict[str, list[str]]:
        return {"botocore/data": self.aws_services, "boto3/data": [], **self.subfolders}


def _recipes_under(parent: Path, shared_services: tuple[str, ...] = ()) -> dict[str, Recipe]:
    recipes = {}
    for file in sorted(parent.glob("*/bundle.toml")):
        table = tomllib.loads(file.read_text(encoding="utf-8"))
        services = [*shared_services, *table.get("aws_services", ())]
        recipes[file.parent.name] = Recipe(file.with_suffix(".txt"), services, table.get("subfolders", {}))
    return recipes


RECIPES = {
    **_recipes_under(Path(clouds.__file__).parent, _SYNC_SERVICES),
    **_recipes_under(Path(__file__).with_name("pins")),
}
