"""Every command has one frozen class of options. Its fields declare the arguments, and this module fills them in."""

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from model_repository_tools.sources import locations, values
from tritongate_core.errors import UserError


@dataclass(frozen=True)
class Spec:
    parse: Callable[[str], object]
    metavar: str | None
    help: str
    default: Any = None
    repeatable: bool = False
    required: bool = False
    flags: tuple[str, ...] = ()
    """Its flags, if they are not just its field's name."""
    ambient: bool = False
    """Whether a TRITONGATE_* variable, or the YAML of a command that reads one, can set it too."""
    split: Callable[[str], list[str]] = lambda text: text.split(",")
    """Divides the text of a repeatable option's variable."""
    is_path: bool = False
    is_guard: bool = False
    """If so, an empty value is refused: it is likely a template's unset variable. Otherwise it counts as not given."""


class Given(NamedTuple):
    """An option's values before parsing, where they were given, and the folder that relative paths start from."""

    texts: Sequence[str]
    origin: str
    base: Path


def option(parse: Callable[[str], object], metavar: str | None, help: str, default: object = None, **more: Any) -> Any:
    """`more` are further fields of `Spec`."""
    spec = Spec(parse, metavar, help, default, **more)
    return field(default=default, metadata={"spec": spec}, repr=not spec.is_guard)


def repeated(parse: Callable[[str], object], metavar: str, help: str, *defaults: object, **more: Any) -> Any:
    return option(parse, metavar, help, defaults, repeatable=True, **more)


def switch(help: str, **more: Any) -> Any:
    return option(values.boolean, None, help, False, **more)


def positional(metavar: str, help: str, nargs: str | None = None) -> Any:
    return field(metadata={"positional": {"metavar": metavar, "help": help, "nargs": nargs}})


def group(kind: type, prefix: str = "") -> Any:
    """The options of another class, each with the prefix before its name."""
    return field(metadata={"group": (kind, prefix)})


def specs(kind: type) -> dict[str, Spec]:
    return {one.name: one.metadata["spec"] for one in fields(kind) if "spec" in one.metadata}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return f"TRITONGATE_{name.upper()}"


def add_arguments(parser: argparse.ArgumentParser, kind: type, prefix: str = "") -> None:
    for one in fields(kind):
        name = prefix + one.name
        if "group" in one.metadata:
            add_arguments(parser, *one.metadata["group"])
        elif keywords := one.metadata.get("positional"):
            parser.add_argument(name, default=[], **keywords)
        elif (spec := one.metadata.get("spec")) and spec.parse is values.boolean:
            parser.add_argument(flag_of(name), action="append_const", const="true", help=spec.help)
        elif spec:
            default = spec.default[0] if spec.repeatable and spec.default else spec.default
            remarks = ["repeatable"] * spec.repeatable + [f"default {default}"] * bool(default)
            text = f"{spec.help} ({'; '.join(remarks)})" if remarks else spec.help
            flags = spec.flags or [flag_of(name)]
            parser.add_argument(
                *flags, dest=name, action="append", required=spec.required, metavar=spec.metavar, help=text
            )


def read_values(
    kind: type, arguments: argparse.Namespace, from_yaml: Mapping[str, Given], prefix: str = ""
) -> dict[str, Any]:
    """The value of each declared field. A flag overrides a variable, which overrides the YAML."""
    found: dict[str, Any] = {}
    for one in fields(kind):
        name = prefix + one.name
        if "group" in one.metadata:
            inner, inner_prefix = one.metadata["group"]
            found[one.name] = inner(**read_values(inner, arguments, {}, inner_prefix))
        elif "positional" in one.metadata:
            value = getattr(arguments, name)
            found[one.name] = tuple(value) if isinstance(value, list) else value
        elif spec := one.metadata.get("spec"):
            found[one.name] = parse(spec, given_directly(name, spec, arguments) or from_yaml.get(name))
    return found


def given_directly(name: str, spec: Spec, arguments: argparse.Namespace) -> Given | None:
    """What a flag or a variable says."""
    if texts := getattr(arguments, name):
        return Given(texts, spec.flags[0] if spec.flags else flag_of(name), Path.cwd())
    text = os.environ.get(variable := variable_of(name)) if spec.ambient else None
    # If a Kubernetes Service is named tritongate, every pod gets TRITONGATE_PORT=tcp://..., which is not meant for us.
    if text is None or text.startswith("tcp://") or not (text or spec.is_guard):
        return None
    try:
        return Given(spec.split(text) if spec.repeatable else [text], variable, Path.cwd())
    except ValueError as error:
        raise UserError(f"{variable}: {error}") from None


def parse(spec: Spec, given: Given | None) -> Any:
    if given is None:
        return spec.default
    if spec.is_guard and not all(map(str.strip, given.texts)):
        raise UserError(f"{given.origin}: it is empty, so it guards nothing; give it a value, or remove it")
    texts = [locations.resolve(one, given.base) if spec.is_path and one != "-" else one.strip() for one in given.texts]
    try:
        parsed = [spec.parse(text) for text in texts]
    except ValueError as error:
        raise UserError(f"{given.origin}: {error}") from None
    return tuple(dict.fromkeys(parsed)) if spec.repeatable else parsed[-1]
