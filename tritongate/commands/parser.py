"""An argument parser whose errors repeat no value, since a mistyped command line may have a secret anywhere."""

import argparse
import difflib
import os
import re
from collections.abc import Sequence
from typing import NoReturn

from model_repository_tools.sources import locations

_FLAG = re.compile(r"--?token(?:[-_]file)?|--[a-z][a-z_-]*|-.?", re.IGNORECASE)
_NOT_A_SOURCE = re.compile(r"[-\u2013\u2014]|(tritongate_)?(token|sig|signature|password)\s*[=:\s]", re.IGNORECASE)


class Parser(argparse.ArgumentParser):
    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    def error(self, message: str) -> NoReturn:
        super().error(re.split(r""":? ['"]""", message)[0])  # argparse puts the user's text in quotes.

    def read(self, argv: Sequence[str], *, intermixed: bool) -> argparse.Namespace:
        arguments, unknown = (self.parse_known_intermixed_args if intermixed else self.parse_known_args)(argv)
        if flag := next(filter(None, map(_FLAG.match, unknown)), None):
            self.error(self._unknown_flag(flag[0]))
        if unknown:
            self.error("there are too many arguments; put a value that has spaces in quotes")
        sources = getattr(arguments, "sources", ())
        for flag_before, before, word in zip(["", "", *argv], ["", *argv], argv, strict=False):
            follows_token = before.startswith("--token=") or flag_before == "--token"
            if word in sources and _is_stray(word, follows_token=follows_token):
                self.error(
                    "an argument is neither a flag nor a source that exists, and is not shown as it may be a secret; "
                    "write a flag as --flag=VALUE, and put a value that has spaces in quotes"
                )
        return arguments

    def _unknown_flag(self, flag: str) -> str:
        if flag in self.flags:
            return f"{flag} runs into its value; write {flag}=VALUE"
        close = difflib.get_close_matches(flag.lower().replace("_", "-"), self.flags, 1, cutoff=0.75)
        return f"unrecognized arguments: {flag}" + (f"; did you mean {close[0]}?" if close else "")


def _is_stray(source: str, *, follows_token: bool) -> bool:
    """Whether a source is rather a mistyped flag, or the rest of a token that has a space in it."""
    if any(os.path.exists(one) or locations.is_url(one) for one in (source, source.partition("=")[2])):
        return False
    return (follows_token and not re.search(r"[./]", source)) or bool(_NOT_A_SOURCE.match(source))
