//! The lines that the commands print.

use std::fmt::Display;
use std::io::Write;

/// Prints a line at once. The work goes on if nobody reads it.
pub fn print_line(line: impl Display) {
    let mut stdout = std::io::stdout().lock();
    let _ = writeln!(stdout, "{line}").and_then(|()| stdout.flush());
}
