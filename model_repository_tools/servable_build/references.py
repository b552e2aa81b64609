"""Finds the modules and paths that a servable's code refers to. The code is parsed here, but never run.

A stage may first open a file when it is called, so importing the servable would not show every file that it needs.
Instead, each expression that builds a path from `__file__`, the working directory and literals is worked out. A part
that is known only at run time becomes UNKNOWN, which stands for any name.
"""

import ast
import contextlib
import enum
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

UNKNOWN = "\N{HORIZONTAL ELLIPSIS}"
# Starts each path that follows from where the servable lies. A literal absolute path means the same on any host.
_ANCHOR = "/<source>"
_IMPORT_FUNCTIONS = ("import_module", "__import__")
_PATH_METHODS = ("joinpath", "with_name", "with_suffix", "as_posix", "format", "replace", "rsplit")


class Use(enum.Enum):
    """What the code does with a path. The value matches the functions that do that."""

    READ = r"open|read_(text|bytes|csv|json)|load|loadtxt|imread|fromfile|from_pretrained"
    """It fails without the file."""
    WRITE = r"write\w*|save\w*|imwrite|tofile|to_csv|\w*FileHandler|basicConfig"
    TEST = r"exists|is_?file|is_?dir|mkdir|makedirs|print"
    SEARCH = r"addsitedir"
    """It is added to `sys.path`."""
    NAME = "="
    """It is assigned to a name, whose uses are recorded too."""
    OTHER = ".*"


def parse(path: Path) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])  # If it is ever imported, the import will report the error.


def imports(tree: ast.Module) -> Iterator[str]:
    """The dotted names that a file imports, including inside functions. A relative one starts with a dot."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module, aliases, level):
                yield from (f"{'.' * level}{module or ''}.{alias.name}" for alias in aliases)
            case ast.Call(function, [ast.Constant(str(module)), *_]) if _name(function) in _IMPORT_FUNCTIONS:
                yield module


class PathFinder:
    """All modules share their names here, so that a path which one module imports from another is known."""

    def __init__(self, working_directory: Path) -> None:
        self.paths: dict[Path, set[Use]] = defaultdict(set)
        """Those that follow from `__file__` or the working directory. Relative paths are among them."""
        self.literals: set[str] = set()
        self._may_fail: set[ast.AST] = set()
        self._cwd = f"{_ANCHOR}{working_directory}"
        self._names: dict[str, Any] = {"pardir": "..", "sep": "/"}
        self._functions: dict[str, Callable[..., Any]] = {
            **{name: getattr(os.path, name) for name in ("join", "dirname", "split", "normpath")},
            **dict.fromkeys(("abspath", "realpath"), self._absolute),
            **dict.fromkeys(("str", "fspath"), str),
            "Path": PurePath,
            "getcwd": lambda: self._cwd,
            "cwd": lambda: PurePath(self._cwd),
        }

    def read(self, modules: Sequence[tuple[Path, ast.Module]]) -> None:
        for _ in range(2):  # The first pass learns the names that a module imports from a later one.
            self.paths.clear()
            for file, tree in modules:
                self._names["__file__"] = f"{_ANCHOR}{file}"
                with contextlib.suppress(RecursionError):  # An expression of hundreds of terms is no path.
                    self._visit(tree, Use.OTHER)

    def _visit(self, node: ast.AST, use: Use) -> None:
        if isinstance(node, ast.expr) and self._record(self._value(node), use):
            return
        if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign | ast.Compare) and _mentions_sys_path(node):
            use = Use.SEARCH
        match node:
            case ast.If(ast.Compare(ast.Name("__name__"))):
                return
            case ast.Call(function) if _name(function) in ("declare_model", "declare_servable"):
                return  # A model's file name starts from its version's folder, not from the working directory.
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value) if use is not Use.SEARCH:
                known = self._value(value)
                self._visit(value, Use.NAME if _name(target) and _is_path(known) else use)
                self._names |= dict.fromkeys(filter(None, map(_name, ast.walk(target))), UNKNOWN)
                self._names[_name(target)] = known
                return
            case ast.Name(name, ast.Store()) | ast.arg(name):
                self._names[name] = UNKNOWN
            case ast.Constant(str(text)):
                self.literals.add(text)
            case ast.Try(body, [_, *_]):
                self._may_fail.update(one for statement in body for one in ast.walk(statement))
            case ast.Call() if use is not Use.SEARCH:
                use = _use_in(node)
                use = Use.OTHER if use is Use.READ and node in self._may_fail else use
        for child in ast.iter_child_nodes(node):
            self._visit(child, use)

    def _record(self, value: Any, use: Use) -> bool:
        """Return whether the value is a path from `__file__` or the working directory."""
        if not _is_path(value) or "\0" in (text := str(value)):
            return False
        anchored = text.startswith(f"{_ANCHOR}/")
        # Any word could be a relative path, and a method often has the name of a neighbouring servable's folder.
        if anchored or (not text.startswith(("/", UNKNOWN)) and ("." in text or "/" in text or use is Use.READ)):
            # The code may have changed its working directory, so a relative path that is missing proves nothing.
            path = Path(self._absolute(text).removeprefix(_ANCHOR))
            self.paths[path].add(use if anchored or use is not Use.READ else Use.OTHER)
        return anchored

    def _absolute(self, path: Any) -> str:
        return UNKNOWN if str(path).startswith(UNKNOWN) else os.path.normpath(os.path.join(self._cwd, path))

    def _value(self, node: ast.AST) -> Any:
        try:
            return self._evaluate(node)
        except (TypeError, ValueError, LookupError, AttributeError):
            return UNKNOWN

    def _evaluate(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Attribute(ast.Name("os" | "sys"), "path"):
                return UNKNOWN
            case ast.Attribute(owner, "parent" | "parents" as attribute):
                return getattr(self._value(owner), attribute)
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
                return self._names[_name(node)]
            case ast.Subscript(items, index):
                return self._value(items)[self._value(index)]
            case ast.BinOp(left, ast.Div(), right) if isinstance(folder := self._value(left), PurePath):
                return folder / self._value(right)
            case ast.BinOp(left, ast.Add(), right):
                return self._value(left) + self._value(right)
            case ast.BinOp(ast.Constant(str(template)), ast.Mod(), right):
                return template % tuple(map(self._value, getattr(right, "elts", [right])))
            case ast.JoinedStr(parts):
                return "".join(str(self._value(part)) for part in parts)
            case ast.FormattedValue(value):
                return self._value(value)
            case ast.Call(ast.Attribute(owner, "resolve" | "absolute")):
                return PurePath(self._absolute(self._value(owner)))
            case ast.Call(ast.Attribute(owner, method), arguments) if method in _PATH_METHODS:
                return getattr(self._value(owner), method)(*map(self._value, arguments))
            case ast.Call(function, arguments):
                return self._functions[_name(function)](*map(self._value, arguments))
        return UNKNOWN


def _is_path(value: Any) -> bool:
    return isinstance(value, str | PurePath) and value != UNKNOWN


def _name(node: ast.AST) -> str:
    """`x` for both `x` and `module.x`."""
    return str(getattr(node, "attr", getattr(node, "id", "")))


def _mentions_sys_path(node: ast.AST) -> bool:
    return any(
        isinstance(one, ast.Attribute) and (_name(one.value), one.attr) == ("sys", "path") for one in ast.walk(node)
    )


def _use_in(call: ast.Call) -> Use:
    options = [*call.args, *(keyword.value for keyword in call.keywords)]
    modes = [str(one.value) for one in options if isinstance(one, ast.Constant)]
    if _name(call.func) == "open" and any(re.fullmatch(r"[wax][bt+]*", mode) for mode in modes):
        return Use.WRITE
    return next(use for use in Use if re.fullmatch(use.value, _name(call.func)))
