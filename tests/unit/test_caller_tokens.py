"""What `predict` and `compare` say about a token that was given wrongly."""

from pathlib import Path

import pytest

from tritongate.commands.credentials import CredentialOptions
from tritongate_core.errors import UserError

URL = "http://127.0.0.1:1/api/predict/s"


def test_a_token_given_in_place_of_its_file_is_not_repeated():
    with pytest.raises(UserError, match=r"^--old-token-file: No such file") as raised:
        CredentialOptions(token_file=Path("s3cret")).open_client(URL, "old")
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(("token", "source"), [("", "--token"), (None, "TRITONGATE_TOKEN")])
def test_an_empty_token_is_warned_about(monkeypatch, capfd, token, source):
    monkeypatch.setenv("TRITONGATE_TOKEN", "")
    CredentialOptions(token=token).open_client(URL).close()
    assert f"{source} is empty" in capfd.readouterr().err
