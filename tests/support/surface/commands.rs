//! What each program's help shows, and the environment variables that the sources read besides.

use std::fs;
use std::path::Path;

use crate::builds::Build;
use crate::{Outcome, command};

const PROGRAMS: [&str; 5] = ["laneway", "kubectl-laneway", "laneway-agent", "laneway-operator", "laneway-ps"];
/// Directories and files that hold nothing that is shipped.
const NOT_SHIPPED: [&str; 7] = ["bench", "build.rs", "examples", "fuzz", "target", "tests", "tests.rs"];

pub async fn list(build: &Build) -> Vec<String> {
    let mut lines = Vec::new();
    let mut pending = Vec::from(PROGRAMS.map(String::from));
    while let Some(name) = pending.pop() {
        let words: Vec<_> = name.split(' ').collect();
        let help = Outcome::of(command(build.program(words[0])).args(&words[1..]).arg("-h")).await.success();
        for (heading, entry) in entries(&help) {
            let (syntax, description) = entry.split_once("  ").unwrap_or((&entry, ""));
            if heading != "Commands:" {
                lines.extend(describe_argument(syntax, description).iter().map(|fact| format!("{name} {fact}")));
            } else if syntax != "help" {
                pending.push(format!("{name} {syntax}"));
            }
        }
        lines.push(name);
    }
    list_variables(&build.source, &mut lines);
    lines
}

/// The entries of a help text, each on one line and with the heading that it stands under.
fn entries(help: &str) -> Vec<(&str, String)> {
    let mut entries: Vec<(&str, String)> = Vec::new();
    let mut heading = "";
    for line in help.lines() {
        let text = line.trim_start();
        match (line.len() - text.len(), entries.last_mut()) {
            (0, _) => heading = line,
            _ if !heading.ends_with(':') => {}
            (7.., Some((_, entry))) => *entry += &format!("  {text}"),
            _ => entries.push((heading, text.into())),
        }
    }
    entries
}

fn describe_argument(syntax: &str, description: &str) -> Vec<String> {
    let words = syntax.split([' ', ',']).filter(|word| !word.is_empty());
    let (flags, values): (Vec<_>, Vec<_>) = words.partition(|word| word.starts_with('-'));
    let name = flags.last().unwrap_or(&syntax);
    let mut facts = vec![name.to_string()];
    if let [short, _] = flags[..] {
        facts.push(format!("{name} is also {short}"));
    }
    if !flags.is_empty() {
        facts.push(format!("{name} takes {} value", if values.is_empty() { "no" } else { "a" }));
    }
    let note = |start| description.split_once(start).and_then(|(_, rest)| rest.split([']', '=']).next());
    facts.extend(note("[env: ").map(|variable| format!("{name} reads {variable}")));
    let choices = note("[possible values: ").into_iter().flat_map(|choices| choices.split(", "));
    facts.extend(choices.map(|choice| format!("{name} may be {choice}")));
    facts
}

fn list_variables(dir: &Path, lines: &mut Vec<String>) {
    for entry in fs::read_dir(dir).expect("a source directory") {
        let path = entry.expect("a directory entry").path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with('.') || NOT_SHIPPED.contains(&&*name) {
            continue;
        }
        if path.is_dir() {
            list_variables(&path, lines);
        } else if name.ends_with(".rs") {
            let source = fs::read_to_string(&path).expect("a source file").replace("env::var_os(", "env::var(");
            let variables = source.split("env::var(\"").skip(1).filter_map(|rest| rest.split('"').next());
            lines.extend(variables.map(|variable| format!("the code reads {variable}")));
        }
    }
}
