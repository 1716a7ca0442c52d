//! How commands print. Nothing here panics when its reader has gone, as `println!` does.

use std::fmt::{self, Display};
use std::io::{self, IsTerminal, Write};

use anyhow::Context;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Json,
}

/// The reader of standard output has gone, which ends a command quietly.
#[derive(Debug)]
pub struct Closed;

impl Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for Closed {}

/// Prints a line on standard output.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        result => result.context("cannot write to standard output"),
    }
}

/// Prints a line on standard error.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr().lock(), "{text}");
}

/// Aligned columns in kubectl's manner, one line for the header and one for each row.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    for row in rows {
        table.add_row(row.iter().map(|cell| plain(cell)));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

/// Errors and conditions come from other machines: they may break neither the layout nor the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Colours the words and marks that name a state, on a terminal only.
pub fn coloured(text: &str) -> String {
    let unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    if unwanted || std::env::var_os("TERM").is_some_and(|term| term == "dumb") || !io::stdout().is_terminal() {
        return text.into();
    }
    let colour = |token: &str| {
        let word = token.trim_end();
        let code = match word {
            "Connecting" | "Joining" | "Draining" | "~" | "!" => 33,
            "Dirty" | "Failed" | "Unknown" | "Gone" | "X" | "?" => 31,
            "AllReady" | "." => 32,
            _ => return token.to_owned(),
        };
        format!("\x1b[{code}m{word}\x1b[0m{}", &token[word.len()..])
    };
    text.split_inclusive(char::is_whitespace).map(colour).collect()
}

/// `value`, or a dash.
pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}
