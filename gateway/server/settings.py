"""What the supervisor tells a gateway worker."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

FOLDER_VARIABLE = "_TRITONGATE_RUN_FOLDER"


@dataclass(frozen=True)
class Settings:
    """Passed in a file in a private folder, because a command line or an environment would show the tokens."""

    triton: list[str]
    max_body_bytes: int
    workers: int
    tokens: list[str] = field(default_factory=list, repr=False)
    service_tokens: dict[str, list[str]] = field(default_factory=dict, repr=False)

    def save(self, folder: Path) -> None:
        with open(folder / "settings.json", "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            json.dump(dataclasses.asdict(self), file)

    @staticmethod
    def load(folder: Path) -> Settings:
        return Settings(**json.loads((folder / "settings.json").read_text()))
