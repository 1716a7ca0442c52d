"""What scripts/module_cycles.py takes for a need between two modules, and what it does not."""

from pathlib import Path

import pytest

import module_cycles

A_NEEDS_B = "pub struct A(crate::b::B);"


def check(directory: Path, files: dict[str, str]) -> list[str]:
    for name, source in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(source)
    return module_cycles.check(directory / "lib.rs")


def check_b(directory: Path, source: str) -> list[str]:
    root = "mod a; mod b; pub use a::A; pub use a::A as Renamed;"
    return check(directory, {"lib.rs": root, "a.rs": A_NEEDS_B, "b.rs": f"pub struct B;\n{source}"})


@pytest.mark.parametrize(
    "source",
    [
        "use crate::a::A;",
        "use super::{a::{self, A as Other}, b};",
        "use crate::Renamed;",
        "use crate::a; fn f(_: a::A) {}",
        "use crate::*; fn f(_: A) {}",
        "fn f<'a>(_: &'a u8, _: char) { g('\"', super::A::new()) }",
        "fn f() { crate::a::made_by_a_macro() }",
        "#[cfg(not(test))] use crate::A;",
        "#[cfg(test)] mod tests { fn f() {} } use crate::A;",
    ],
)
def test_a_circle_is_reported_with_its_lines(tmp_path: Path, source: str) -> None:
    [fault] = check_b(tmp_path, source)
    assert "crate::a needs crate::b" in fault
    assert "crate::b needs crate::a" in fault
    assert "a.rs:1" in fault
    assert "b.rs:2" in fault


@pytest.mark.parametrize(
    "source",
    [
        "/// See [crate::A].\n/* /* nested */ crate::A */",
        'const S: [&str; 2] = ["\\" crate::A", r#"" crate::A"#];',
        "#[cfg(test)] mod tests { use crate::A; }",
        "#[cfg(test)] mod tests;",
        "use other::a::A;",
    ],
)
def test_comments_strings_tests_and_other_crates_are_no_need(tmp_path: Path, source: str) -> None:
    assert check_b(tmp_path, source) == []


def test_a_parent_may_re_export_its_child_but_not_use_it(tmp_path: Path) -> None:
    parent = "mod child; pub use child::Child; pub struct Parent;"
    child = "pub struct Child(super::Parent);"
    assert check(tmp_path, {"lib.rs": parent, "child.rs": child}) == []
    assert len(check(tmp_path, {"lib.rs": parent + "fn f(_: Child) {}"})) == 1
    assert len(check(tmp_path, {"lib.rs": parent + "fn f() { child::run() }"})) == 1


def test_only_an_inherent_impl_binds_a_type_to_another_module(tmp_path: Path) -> None:
    files = {"lib.rs": "mod a; mod b;", "a.rs": "pub struct A<T>(T);"}
    assert check(tmp_path, files | {"b.rs": "impl<T> Drop for crate::a::A<T> {}"}) == []
    [fault] = check(tmp_path, files | {"b.rs": "use crate::a::A; impl<T: Fn() -> u8> A<T> {}"})
    assert "impl A" in fault


def test_a_circle_may_be_long(tmp_path: Path) -> None:
    files = {"a.rs": A_NEEDS_B, "b.rs": "pub struct B(crate::c::C);", "c.rs": "pub struct C(crate::a::A);"}
    [fault] = check(tmp_path, files | {"lib.rs": "mod a; mod b; mod c; fn f(_: a::A) {}"})
    assert "3 modules need each other" in fault


def test_mod_rs_is_refused(tmp_path: Path) -> None:
    [fault] = check(tmp_path, {"lib.rs": "mod a;", "a/mod.rs": ""})
    assert "name this file a.rs" in fault
