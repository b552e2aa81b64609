"""One version of a service as it was built, whether it is staged or in the repository."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.planning.report import ModelReport
from tritongate_core.manifest import Manifest


@dataclass(frozen=True)
class BuiltVersion:
    fingerprint: str
    reports: Sequence[ModelReport]
    parent: Path
    """The folder that holds its models."""
    is_staged: bool = False
    gives_nan: bool = False
    """Whether the build saw NaN in its answers to the user's own requests."""

    @property
    def number(self) -> int:
        return self.manifests[0].version

    @property
    def manifests(self) -> list[Manifest]:
        return [report.manifest for report in self.reports]

    @property
    def folders(self) -> list[Path]:
        return [self.parent / report.name for report in self.reports]

    @property
    def export_hash(self) -> str:
        """The first part of the fingerprint."""
        return self.fingerprint.partition("-")[0]

    @property
    def is_servable(self) -> bool:
        return any(manifest.methods for manifest in self.manifests)


def default_version(versions: Sequence[BuiltVersion]) -> BuiltVersion | None:
    """The one that takes the calls that name no version."""
    eligible = (version for version in versions if not version.manifests[0].policy.only_by_name)
    return max(eligible, key=lambda version: version.number, default=None)
