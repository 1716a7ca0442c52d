//! The `laneway` command.

fn main() -> std::process::ExitCode {
    laneway_cli::command("laneway")
}
