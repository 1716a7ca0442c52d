#!/usr/bin/env python3
"""Fails if, inside one crate, modules need each other, or if a module's file is named mod.rs.

Usage: scripts/module_cycles.py [CRATE...]

It checks the libraries and programs of the Cargo workspace that holds the current directory, or the named packages.
A module needs the module that defines an item which it names, however many re-exports lie between the two. A re-export
alone is no need. An inherent `impl` of another module's type is a need in both directions. Code under `#[cfg(test)]` is
left out. The check reads tokens and expands no macro, so an item that a macro defines belongs to the module in which
its path ends.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

TOKEN = re.compile(
    r"""(?P<comment>/\*)
    | (?P<skip>//[^\n]*|\s+)
    | (?P<literal>[bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | [bc]?"(?:\\.|[^"\\])*" | b?'(?:\\.[^']*|[^'\\])' | '\w+)
    | (?:r\#)?\w+ | :: | -> | => | .""",
    re.VERBOSE | re.DOTALL,
)
COMMENT_EDGE = re.compile(r"/\*|\*/")
TEST_ONLY = re.compile(r"cfg \( (all \( )?test\b")
CLOSERS = {"(": ")", "[": "]", "{": "}"}
DEFINERS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}

Segments = tuple[str, ...]


class Token(NamedTuple):
    text: str
    line: int


class Mention(NamedTuple):
    path: Segments
    line: int
    is_impl: bool = False


@dataclass(eq=False)
class Module:
    name: str
    file: Path
    parent: Module | None
    children: dict[str, Module] = field(default_factory=dict)
    items: set[str] = field(default_factory=set)
    imports: dict[str, Segments] = field(default_factory=dict)
    globs: list[Segments] = field(default_factory=list)
    mentions: list[Mention] = field(default_factory=list)

    def walk(self) -> Iterator[Module]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def tokenize(source: str) -> list[Token]:
    tokens = []
    position, line = 0, 1
    while match := TOKEN.match(source, position):
        end = match.end()
        if match["comment"]:
            end = end_of_comment(source, position)
        elif not match["skip"]:
            tokens.append(Token(match[0], line))
        line += source.count("\n", position, end)
        position = end
    return tokens


def end_of_comment(source: str, start: int) -> int:
    depth = 0
    for edge in COMMENT_EDGE.finditer(source, start):
        depth += 1 if edge[0] == "/*" else -1
        if depth == 0:
            return edge.end()
    return len(source)


def is_name(text: str) -> bool:
    return text.removeprefix("r#").isidentifier()


class Parser:
    """Fills a module from its tokens, and reads its children from `directory`."""

    def __init__(self, module: Module, tokens: list[Token], directory: Path) -> None:
        self.module = module
        self.tokens = tokens
        self.directory = directory
        self.position = 0

    def peek(self, offset: int = 0) -> str:
        index = self.position + offset
        return self.tokens[index].text if 0 <= index < len(self.tokens) else ""

    def take(self) -> str:
        self.position += 1
        return self.peek(-1)

    def line(self) -> int:
        return self.tokens[self.position].line

    def take_group(self) -> list[Token]:
        """Takes a pair of brackets, and returns what is between them."""
        start = self.position
        closer = CLOSERS[self.take()]
        while self.peek() not in (closer, ""):
            self.skip_tree()
        self.take()
        return self.tokens[start + 1 : self.position - 1]

    def skip_tree(self) -> None:
        if self.peek() in CLOSERS:
            self.take_group()
        else:
            self.take()

    def parse(self) -> None:
        depth = 0
        while word := self.peek():
            if word == "#" and self.peek(1) == "[":
                self.attribute()
            elif word == "use" and self.peek(1) != "<":
                is_public = self.peek(-1) in ("pub", ")")
                self.take()
                self.use_tree((), is_public)
            elif word == "mod" and is_name(self.peek(1)):
                self.child()
            elif word == "impl" and depth == 0 and self.peek(-1) in ("", "}", ";", "]"):
                self.impl()
            elif word in DEFINERS and self.peek(1) not in DEFINERS and is_name(self.peek(1)):
                self.take()
                name = self.take()
                if depth == 0:
                    self.module.items.add(name)
            elif is_name(word) and self.peek(-1) not in (".", "::") and self.peek(1) != ":":
                line = self.line()
                self.module.mentions.append(Mention(self.take_path(), line))
            else:
                depth += (word in CLOSERS) - (word in CLOSERS.values())
                self.take()

    def take_path(self) -> Segments:
        path = [self.take()]
        while self.peek() == "::" and is_name(self.peek(1)):
            self.take()
            path.append(self.take())
        return tuple(path)

    def attribute(self) -> None:
        self.take()
        if not TEST_ONLY.match(" ".join(token.text for token in self.take_group())):
            return
        # The attribute covers one item, statement or field.
        while self.peek() not in (";", ",", "{", "}", ")", ""):
            self.skip_tree()
        if self.peek() == "{":
            self.take_group()

    def use_tree(self, prefix: Segments, is_public: bool) -> None:
        line = self.line()
        if self.peek() == "::":
            prefix = (self.take(),)
        if self.peek() == "*":
            self.take()
            self.module.globs.append(prefix)
        elif self.peek() == "{":
            self.take()
            while self.peek() != "}":
                self.use_tree(prefix, is_public)
                if self.peek() == ",":
                    self.take()
            self.take()
        else:
            path = prefix + self.take_path()
            if self.peek() == "::":
                self.take()
                self.use_tree(path, is_public)
            else:
                self.use_name(path[:-1] if path[-1] == "self" else path, line, is_public)

    def use_name(self, path: Segments, line: int, is_public: bool) -> None:
        name = path[-1]
        if self.peek() == "as":
            self.take()
            name = self.take()
        self.module.imports[name] = path
        if not is_public:
            self.module.mentions.append(Mention(path, line))

    def child(self) -> None:
        self.take()
        name = self.take()
        directory = self.directory / name
        if self.peek() == "{":
            file = self.module.file
            tokens = self.take_group()
        else:
            file = self.directory / f"{name}.rs"
            if not file.exists():
                file = directory / "mod.rs"
            tokens = tokenize(file.read_text())
        child = Module(f"{self.module.name}::{name}", file, self.module)
        self.module.children[name] = child
        Parser(child, tokens, directory).parse()

    def impl(self) -> None:
        """Notes the type of an inherent impl, and leaves its header to be read as any other code."""
        line = self.line()
        self.take()
        start = self.position
        outside_generics: list[Segments] = []
        depth = 0
        while self.peek() not in ("{", "where", ""):
            if depth == 0 and is_name(self.peek()):
                outside_generics.append(self.take_path())
            else:
                depth += {"<": 1, ">": -1}.get(self.take(), 0)
        if outside_generics and ("for",) not in outside_generics:
            self.module.mentions.append(Mention(outside_generics[-1], line, is_impl=True))
        self.position = start


def read_crate(root: Path) -> Module:
    crate = Module("crate", root, None)
    Parser(crate, tokenize(root.read_text()), root.parent).parse()
    return crate


class Target(NamedTuple):
    """What a path leads to: an item that `module` defines, or else the module itself."""

    module: Module
    is_item: bool


Trail = frozenset[tuple[Module, str]]


def resolve(module: Module, path: Segments, as_module: bool = False, trail: Trail = frozenset()) -> Target | None:
    """Follows a path from a module. The answer is None for what the crate does not define."""
    for index, name in enumerate(path):
        if name == "crate":
            while module.parent:
                module = module.parent
        elif name == "super":
            module = module.parent or module
        elif name != "self":
            target = look_up(module, name, as_module or index + 1 < len(path), trail)
            if target is None and index > 0 and name not in module.imports:
                return Target(module, is_item=True)
            if target is None or target.is_item:
                return target
            module = target.module
    return Target(module, is_item=False)


def look_up(module: Module, name: str, as_module: bool, trail: Trail) -> Target | None:
    if as_module and name in module.children:
        return Target(module.children[name], is_item=False)
    if name in module.items and not (as_module and name.islower()):
        return Target(module, is_item=True)
    if (module, name) in trail:
        return None
    trail |= {(module, name)}
    if name in module.imports:
        return resolve(module, module.imports[name], as_module, trail)
    if name in module.children:
        return Target(module.children[name], is_item=False)
    for glob in module.globs:
        if glob[0] == name:
            continue
        source = resolve(module, glob, True, trail)
        if source and not source.is_item and (target := look_up(source.module, name, as_module, trail)):
            return target
    return None


def find_needs(crate: Module) -> dict[Module, dict[Module, str]]:
    """For each module, the modules that it needs, each with the first line that shows it."""
    needs: dict[Module, dict[Module, str]] = {module: {} for module in crate.walk()}
    for module in needs:
        for mention in module.mentions:
            target = resolve(module, mention.path)
            if target is None or not target.is_item or target.module is module:
                continue
            place = f"{os.path.relpath(module.file)}:{mention.line}"
            path = "::".join(mention.path)
            needs[module].setdefault(target.module, f"{place}: {path}")
            if mention.is_impl:
                needs[target.module].setdefault(module, f"{place}: impl {path}")
    return needs


def reachable(needs: dict[Module, dict[Module, str]], start: Module) -> set[Module]:
    found: set[Module] = set()
    pending = [start]
    while pending:
        new = needs[pending.pop()].keys() - found
        found |= new
        pending += new
    return found


def check(root: Path) -> list[str]:
    """Describes each fault of the crate whose root is this file."""
    needs = find_needs(read_crate(root))
    files = sorted({module.file for module in needs if module.file.name == "mod.rs"})
    faults = [f"{os.path.relpath(file)}: name this file {file.parent.name}.rs, beside its directory" for file in files]
    reach = {module: reachable(needs, module) for module in needs}
    for module in needs:
        circle = [other for other in needs if other in reach[module] and module in reach[other]]
        if not circle or circle[0] is not module:
            continue
        lines = [f"{os.path.relpath(root)}: {len(circle)} modules need each other"]
        for user in circle:
            lines += [
                f"    {user.name} needs {used.name}: {why}" for used, why in needs[user].items() if used in circle
            ]
        faults.append("\n".join(lines))
    return faults


def main(names: list[str]) -> int:
    metadata = subprocess.check_output(["cargo", "metadata", "--no-deps", "--offline", "--format-version=1"])
    packages = {package["name"]: package["targets"] for package in json.loads(metadata)["packages"]}
    if unknown := [name for name in names if name not in packages]:
        print(f"there is no crate {unknown[0]}; the workspace has {', '.join(packages)}", file=sys.stderr)
        return 2
    faults = []
    for name in names or packages:
        for target in packages[name]:
            if target["kind"] != ["test"]:
                faults += check(Path(target["src_path"]))
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
