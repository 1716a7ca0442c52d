//! The `laneway` command as a kubectl plugin.

fn main() -> std::process::ExitCode {
    laneway_cli::command("kubectl laneway")
}
