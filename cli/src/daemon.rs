//! What the operator and the agent have in common as processes: the log, the runtime, and ending on a panic.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

/// Runs a daemon, with its log on standard error.
pub fn run(daemon: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    start_logging()?;
    abort_on_panic();
    // The control side waits on the API server, and needs no thread for each of a large node's cores.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    runtime.block_on(daemon)
}

fn start_logging() -> anyhow::Result<()> {
    let filter = EnvFilter::builder().with_default_directive(tracing::Level::INFO.into()).from_env_lossy();
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    match std::env::var("LANEWAY_LOG_FORMAT").unwrap_or_default().as_str() {
        "" | "text" => log.with_ansi(std::io::stderr().is_terminal()).init(),
        "json" => log.json().flatten_event(true).with_span_list(false).init(),
        other => anyhow::bail!("LANEWAY_LOG_FORMAT is {other:?}, and must be text or json"),
    }
    Ok(())
}

/// Makes a panic on any thread or task end the process, so that the kubelet starts it again. A daemon that went on
/// without that thread would pass its probes, and yet might never confirm a fence.
fn abort_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let backtrace = std::backtrace::Backtrace::capture();
        let trace = match backtrace.status() {
            std::backtrace::BacktraceStatus::Captured => format!("\n{backtrace}"),
            _ => String::new(),
        };
        tracing::error!(thread = std::thread::current().name(), "ending, because a thread has {panic}{trace}");
        // Unlike `exit`, this runs no exit handler beside workers that still use the members' memory.
        std::process::abort();
    }));
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use rustix::process::{Resource, Rlimit, Signal, setrlimit};

    use super::*;

    /// Tells a copy of this test program to be the daemon, and where to panic.
    const PANIC_ON: &str = "LANEWAY_TEST_PANIC_ON";

    /// Survives the panic and succeeds, unless the process is ended.
    async fn daemon_that_ignores_a_panic(on: &str) -> anyhow::Result<()> {
        let fail = || panic!("a helper broke");
        match on {
            "thread" => assert!(std::thread::spawn(fail).join().is_err()),
            "task" => assert!(tokio::spawn(async move { fail() }).await.is_err()),
            _ => assert!(tokio::task::spawn_blocking(fail).await.is_err()),
        }
        Ok(())
    }

    #[test]
    fn a_panic_on_any_thread_or_task_ends_the_daemon_with_a_log_line() {
        if let Ok(on) = std::env::var(PANIC_ON) {
            setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
            return run(daemon_that_ignores_a_panic(&on)).unwrap();
        }
        for on in ["thread", "task", "blocking task"] {
            let mut copy = Command::new(std::env::current_exe().unwrap());
            copy.args(["--exact", "daemon::tests::a_panic_on_any_thread_or_task_ends_the_daemon_with_a_log_line"]);
            copy.env(PANIC_ON, on).env("LANEWAY_LOG_FORMAT", "json").env_remove("RUST_LOG");
            let output = copy.output().unwrap();

            let log = String::from_utf8_lossy(&output.stderr);
            assert_eq!(output.status.signal(), Some(Signal::ABORT.as_raw()), "{on}: {log}");
            let line: serde_json::Value = serde_json::from_str(&log).unwrap();
            assert_eq!(line["level"], "ERROR");
            assert!(line["message"].as_str().unwrap().contains("a helper broke"), "{on}: {log}");
        }
    }
}
