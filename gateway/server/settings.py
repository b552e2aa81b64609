"""What the supervisor tells a gateway worker."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from gateway.cutover.plan import CutoverPlan
from gateway.dispatch.admission import TokenChecker, TokenDoubts
from tritongate_core.files import private_opener

FOLDER_VARIABLE = "_TRITONGATE_RUN_FOLDER"


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """Passed in a file in a private folder, because a command line or an environment would expose the tokens."""

    triton: list[str]
    max_body_bytes: int
    workers: int
    generation: int = 0
    """A worker reports it as SETTINGS_HELD, once it uses these settings and has read Triton's index after them."""
    tokens: list[str] = field(default_factory=list, repr=False)
    service_tokens: dict[str, list[str]] = field(default_factory=dict, repr=False)
    """Workers reload the tokens when the file is saved again. Any field not marked so needs a restart."""
    token_doubts: TokenDoubts = field(default_factory=TokenDoubts)
    token_names_checked: bool = False
    """Whether the supervisor reports tokens that name no service. It cannot when Triton is not its own."""
    starting: list[str] = field(default_factory=list)
    """The services that `serve` is still building or loading at start-up. Workers reload this too."""
    release_checked: list[str] = field(default_factory=list)
    """The services whose recent requests are kept for the release check. Workers reload this too."""
    clients_verified: bool = False
    """Whether the listener requires a verified client certificate, which then replaces the token."""
    triton_tls: bool = False
    triton_ca: str | None = None
    triton_cert: str | None = None
    triton_key: str | None = field(default=None, repr=False)
    """These three are PEM text."""
    max_flight_bytes: int
    max_flight_requests: int
    metrics_path: str | None = None
    """A second path for /metrics, for scrapers that were set up for TensorFlow Serving."""
    cors: bool = False
    """Whether TensorFlow Serving's REST replies carry CORS headers."""
    tensor_content: bool = False
    """Whether TensorFlow Serving's gRPC replies hold their values in tensor_content."""
    max_connection_age_ms: int | None = None
    access_log: str | None = None
    """A file to append to, or "-" for standard output."""
    record: str | None = None
    record_rate: float
    record_max_bytes: int
    cutover: CutoverPlan | None = None
    """Workers reload this too."""

    def token_checker(self) -> TokenChecker:
        return TokenChecker(self.tokens, self.service_tokens, self.token_doubts, waived=self.clients_verified)

    def save(self, folder: Path) -> None:
        draft = folder / "settings.unsaved"  # A worker may read at any moment.
        with open(draft, "wb", opener=private_opener) as file:
            pickle.dump(self, file)
        draft.replace(folder / "settings")

    @staticmethod
    def load(folder: Path) -> "WorkerSettings":
        return cast(WorkerSettings, pickle.loads((folder / "settings").read_bytes()))
