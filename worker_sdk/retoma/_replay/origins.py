"""Tells apart two functions that have the same name.

A call names its function, and says in its *origin* where the caller found it. A worker whose
function of that name is somewhere else must decide whether it has moved, or is another function.

An origin reads `module:qualified.name#code module workflow`. `code` is a hash. The last two words
name the caller, if its own code mentions the function. All three may be missing.
"""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from hashlib import blake2b
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Literal
from weakref import WeakValueDictionary

from retoma._payloads.signature import Call
from retoma._shared.protocol import STUB

Verdict = Literal["same", "other", "unknown"]

_LONGEST = 200
_MOST_REMEMBERED = 1000
_RENAMED_MODULES = ("__main__", "__mp_main__", "_retoma_app_")

# Every definition in this process that a call can mean in particular, by name and place.
_defined: "WeakValueDictionary[tuple[str, str], Origin]" = WeakValueDictionary()


class Origin:
    """Says where a workflow or an activity is defined. A `named` one is known by name alone."""

    def __init__(self, fn: Any, name: str, named: bool) -> None:
        self._fn = fn = inspect.unwrap(fn)
        self._name = name
        self._code: CodeType | None = getattr(fn, "__code__", None)
        self.place = self.text = ""
        self._texts: dict[Origin, str] = {}
        self._verdicts: dict[tuple[str, int], Verdict] = {}
        self._module = "" if self._code is None else _module_of(fn).replace(" ", "_")
        # The places of the methods that it overrides.
        self.overrides: frozenset[str] = frozenset()
        self.is_stub = self._code is not None and _is_stub(self._code)
        if self.is_stub:
            self.text = STUB
        # A function that is made inside another is a test's fake, or one of many versions.
        if named or self.is_stub or self._code is None or "<locals>" in fn.__qualname__:
            return
        place = f"{self._module}:{fn.__qualname__}"
        if len(place.encode()) < _LONGEST and place.isprintable() and " " not in place:
            self.place, self.text = place, f"{place}#{_hash(self._code)}"
            _defined[name, place] = self

    def stamp(self, call: Call, workflow: "Origin") -> None:
        """Give a call that this workflow makes its origin."""
        if self.is_stub:
            call.origin, call.defaults = STUB, ()  # the real function has the real defaults
        elif self.place:
            if (text := self._texts.get(workflow)) is None:
                caller = f" {workflow._module} {workflow._name}"
                text = self.text + (caller if self.place in workflow._mentions else "")
                self._texts[workflow] = text
            call.origin = text

    def refusal(self, origin: str, workflows: Mapping[str, Any]) -> str:
        """Say why a call with this origin is not meant for this function, if it is not.

        `workflows` are those of the worker that has the function.
        """
        place = origin.partition("#")[0]
        if not self.place or place in (self.place, "", STUB) or place in self.overrides:
            return ""
        if (key := (origin, len(_defined))) not in self._verdicts:
            if len(self._verdicts) >= _MOST_REMEMBERED:
                self._verdicts.clear()
            self._verdicts[key] = self._judge(place, origin.partition("#")[2].partition(" ")[0])
        verdict = self._verdicts[key]
        module, _, name = origin.partition(" ")[2].partition(" ")
        if verdict != "same" and name in workflows:
            caller: Origin = workflows[name]._origin
            # Where the caller's version has that function, this version has this one.
            replaced = self.place in caller._mentions and place not in caller._mentions
            if replaced and (verdict == "unknown" or caller._module != module):
                return ""
        if verdict == "same":
            return ""
        return (
            f"The call is for {place.replace(':', '.')}, but this worker's {self._name} is "
            f"{self.place.replace(':', '.')}. If they are two functions, give one another name "
            f"with name=, or another queue. If this one replaces that, give it name={self._name!r}."
        )

    def _judge(self, place: str, code: str) -> Verdict:
        module, _, qualified = place.partition(":")
        own_module = self.place.partition(":")[0]
        path = _source_of(module)
        own_file = path is not None and self._code is not None and _same(path, self._code)
        if own_file and qualified == self._fn.__qualname__:
            return "same"  # one file, imported under two names
        if (self._name, place) in _defined:
            return "other"
        if path is not None:
            return "other" if module not in sys.modules and _defines(path, qualified) else "same"
        # Its module is gone, or belongs to another program. Only its code can tell which.
        respelled = f".{module}".endswith(f".{own_module}") or own_module.endswith(f".{module}")
        return "same" if respelled or not code or self.text.endswith(f"#{code}") else "unknown"

    @cached_property
    def _mentions(self) -> frozenset[str]:
        """Return the places of the definitions that this function's own code names."""
        if self._code is None:
            return frozenset()
        names = {name for code in _codes(self._code) for name in code.co_names}
        level = [value for name, value in list(self._fn.__globals__.items()) if name in names]
        for cell in self._fn.__closure__ or ():
            with suppress(ValueError):  # it is not assigned yet
                level.append(cell.cell_contents)
        places = set()
        for _ in range(4):  # as far as `package.module.instance.method`
            deeper: dict[int, object] = {}
            for value in level:
                if isinstance(origin := inspect.getattr_static(value, "_origin", None), Origin):
                    places.add(origin.place)
                else:
                    deeper |= {id(member): member for member in _members(value, names)}
            level = list(deeper.values())
        return frozenset(places)


def _members(value: object, names: set[str]) -> Iterator[object]:
    if issubclass(type(value), ModuleType):
        spaces = [vars(value)]
    else:
        kind: Any = value if issubclass(type(value), type) else type(value)
        spaces = [vars(base) for base in kind.__mro__[:-1]]
    return (space[name] for space in spaces for name in names if name in space)


def _module_of(fn: Any) -> str:
    """Return a function's module. A script goes by the name under which others would import it."""
    module = str(fn.__module__)
    if not module.startswith(_RENAMED_MODULES):
        return module
    space = getattr(fn, "__globals__", {})
    spec = space.get("__spec__")
    if spec is not None and not spec.name.startswith(_RENAMED_MODULES):
        return str(spec.name)
    return Path(space["__file__"]).stem if "__file__" in space else module


def _source_of(module: str) -> Path | None:
    """Find a module's file without importing it, or any package above it."""
    if (file := getattr(sys.modules.get(module), "__file__", None)) is not None:
        return Path(file)
    first, *rest = module.split(".")
    try:
        spec: ModuleSpec | None = find_spec(first)
        for part in rest:
            folders = None if spec is None else spec.submodule_search_locations
            spec = PathFinder.find_spec(part, list(folders)) if folders else None
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec is not None and spec.has_location and spec.origin else None


def _same(path: Path, code: CodeType) -> bool:
    return path.resolve() == Path(code.co_filename).resolve()


def _defines(path: Path, qualified: str) -> bool:
    try:
        module = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return True
    return any(code.co_qualname == qualified and not _is_stub(code) for code in _codes(module))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _hash(code: CodeType) -> str:
    """Hash the names and the text in a function, which unlike bytecode outlast Python's version."""
    words = {
        word
        for each in _codes(code)
        for word in (*each.co_names, *each.co_varnames, *each.co_consts)
        if isinstance(word, str) and word.isascii() and word.strip() and "\n" not in word
    }
    return blake2b(repr(sorted(words)).encode(), digest_size=4).hexdigest()


def _is_stub(code: CodeType) -> bool:
    """Return whether a function's body is only `...`, `pass`, a docstring or a `raise`."""
    loaded: list[object] = []
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if name == "RAISE_VARARGS":
            return True
        if name in ("RETURN_VALUE", "RETURN_CONST"):
            return [*loaded, instruction.argval][:1] == [None] and len(loaded) <= 1
        if name == "LOAD_CONST" or (name == "LOAD_GLOBAL" and not loaded):
            loaded.append(instruction.argval)
        elif name.startswith(("LOAD", "STORE", "IMPORT", "BUILD")) or "JUMP" in name:
            return False
    return False
