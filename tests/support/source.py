"""Looking names up in a package's source, without importing it."""

import ast
from functools import cache
from importlib.util import resolve_name
from inspect import Parameter, Signature
from typing import NamedTuple

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


class Found(NamedTuple):
    module: str
    node: ast.AST  # The definition. For a module, its whole tree.


class Source:
    def __init__(self, root):
        """`root` holds the package: a `Path`, or a `zipfile.Path` for a wheel."""
        self._root, self._module = root, cache(self._parse)

    def find(self, dotted):
        """Raises `LookupError`. It follows imports and base classes."""
        top, *names = dotted.split(".")
        found = self._module(top)
        for name in names:
            if not (found := found and self._member(found, name)):
                raise LookupError(f"{dotted} is missing")
        return found

    def bases(self, found):
        """Those in the package."""
        names = (ast.unparse(base).partition("[")[0] for base in found.node.bases)
        bases = (self._member(self._module(found.module), name) for name in names)
        return [base for base in bases if base and isinstance(base.node, ast.ClassDef)]

    def _parse(self, module):
        path = module.replace(".", "/")
        for file in (self._root / f"{path}.py", self._root / f"{path}/__init__.py"):
            if file.exists():
                tree = ast.parse(file.read_bytes())
                tree.package = module.rpartition(".")[0] if file.name != "__init__.py" else module
                return Found(module, tree)
        return None

    def _member(self, found, name):
        module, scope = found
        if not isinstance(scope, ast.Module | ast.ClassDef):
            return None
        for node in _statements(scope):
            if name in _bound(node):
                return Found(module, node)
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if (alias.asname or alias.name) == name:
                    origin = resolve_name("." * node.level + (node.module or ""), scope.package)
                    inner = self._module(origin) if origin != module else None
                    if member := inner and self._member(inner, alias.name):
                        return member
        if isinstance(scope, ast.Module):
            return self._module(f"{module}.{name}")
        for node in ast.walk(scope):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stored and ast.unparse(node) == f"self.{name}":
                return Found(module, node)
        return next(filter(None, (self._member(base, name) for base in self.bases(found))), None)


def _statements(scope):
    """The last first, since it is the one that holds."""
    for node in reversed(scope.body + getattr(scope, "orelse", [])):
        yield from _statements(node) if isinstance(node, ast.If | ast.Try) else [node]


def _bound(node):
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return [*map(ast.unparse, targets)]


def signature_of(function):
    """Without `self`. A default is only marked as there."""
    given, empty = function.args, Parameter.empty
    names = [*given.posonlyargs, *given.args]
    defaults = [empty] * (len(names) - len(given.defaults)) + [None] * len(given.defaults)
    parameters = [
        Parameter(each.arg, Parameter.POSITIONAL_OR_KEYWORD, default=default)
        for each, default in zip(names, defaults, strict=True)
        if each.arg not in ("self", "cls")
    ]
    parameters += [Parameter("args", Parameter.VAR_POSITIONAL)] if given.vararg else []
    parameters += [
        Parameter(each.arg, Parameter.KEYWORD_ONLY, default=None if default else empty)
        for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
    ]
    parameters += [Parameter("kwargs", Parameter.VAR_KEYWORD)] if given.kwarg else []
    return Signature(parameters)
