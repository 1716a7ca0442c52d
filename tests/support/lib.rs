//! Internal to Laneway: the simulator and the tests that run real processes.

pub mod api;
pub mod builds;
pub mod daemons;
pub mod dev;
pub mod faults;
pub mod guests;
pub mod heap;
pub mod image;
pub mod lane_sets;
pub mod model;
pub mod nodes;
pub mod pods;
pub mod records;
pub mod surface;
pub mod wait;

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use kube::config::{KubeConfigOptions, Kubeconfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Command;

/// A path in the checkout.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the workspace").join(path)
}

/// One of Laneway's programs, from beside this one or, for a test, from the directory above.
pub fn binary(name: &str) -> PathBuf {
    let test = std::env::current_exe().expect("the test's own path");
    let path = test.ancestors().skip(1).find(|dir| !dir.ends_with("deps")).expect("a directory").join(name);
    assert!(path.is_file(), "{} is missing: run `make build` first", path.display());
    path
}

/// A command that is killed with its handle, and that cannot find the user's own cluster.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("KUBECONFIG", "/nonexistent/kubeconfig").env_remove("KUBERNETES_SERVICE_HOST");
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// A client of the cluster in a kubeconfig.
pub async fn client(kubeconfig: &Path) -> kube::Client {
    let kubeconfig = Kubeconfig::read_from(kubeconfig).expect("a kubeconfig");
    let config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
    let mut config = config.expect("a usable kubeconfig");
    config.proxy_url = None;
    config.try_into().expect("a client")
}

/// The whole response to a GET, if its status is 200.
pub async fn http_get(address: &str, route: &str) -> anyhow::Result<String> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(format!("GET {route} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut response = String::new();
    wait::done("a response", stream.read_to_string(&mut response)).await?;
    anyhow::ensure!(response.starts_with("HTTP/1.0 200"), "{response}");
    Ok(response)
}

/// The files of tests/manifests/good or tests/manifests/bad.
pub fn manifests(kind: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(repository("tests/manifests").join(kind)).expect("the manifests");
    let mut files: Vec<_> = entries.map(|entry| entry.expect("a manifest").path()).collect();
    assert!(!files.is_empty(), "there are no {kind} manifests");
    files.sort();
    files
}

/// The word that the refusal of a bad manifest must name: the last of its first line.
pub fn refusal_word(manifest: &Path) -> String {
    let text = std::fs::read_to_string(manifest).expect("a manifest");
    text.lines().next().and_then(|line| line.split_whitespace().last()).expect("a first line").to_owned()
}

/// One object of each kind, with every field that the first release stores.
pub fn stored_objects() -> [serde_json::Value; 4] {
    serde_json::from_str(include_str!("../golden/objects-v1alpha1.json")).expect("four objects")
}

/// Asserts that `now` has all of `stored`. It may have more fields.
#[track_caller]
pub fn assert_kept(stored: &serde_json::Value, now: &serde_json::Value) {
    let lost =
        json_patch::diff(stored, now).0.into_iter().filter(|it| !matches!(it, json_patch::PatchOperation::Add(_)));
    assert_eq!(Vec::from_iter(lost), []);
}

/// How a command ended.
pub struct Outcome {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    command: String,
}

impl Outcome {
    /// Runs `command` to its end, which must come within [`wait::PATIENCE`].
    pub async fn of(command: &mut Command) -> Self {
        Self::within(wait::PATIENCE, command).await
    }

    pub async fn within(limit: std::time::Duration, command: &mut Command) -> Self {
        let words = [command.as_std().get_program()].into_iter().chain(command.as_std().get_args());
        let line = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
        let output = tokio::time::timeout(limit, command.output()).await;
        let output = output.unwrap_or_else(|_| panic!("`{line}` did not end in {limit:?}"));
        let output = output.unwrap_or_else(|error| panic!("cannot run `{line}`: {error}"));
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { code: output.status.code(), stdout, stderr, command: line }
    }

    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.success()).expect("JSON on standard output")
    }

    /// Asserts that the command failed with exit code 1, and that its message has `words`.
    #[track_caller]
    pub fn refused(self, words: &str) {
        assert!(self.code == Some(1) && self.stderr.contains(words), "expected a refusal with {words:?}, but {self}");
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` ended with {:?}:\n{}{}", self.command, self.code, self.stdout, self.stderr)
    }
}

/// Prints the end of every `.log` file under `dir`, for a test that is failing.
pub fn print_logs(dir: &Path) {
    let mut paths: Vec<_> = std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        if path.is_dir() {
            print_logs(&path);
        } else if path.extension().is_some_and(|extension| extension == "log") {
            let bytes = std::fs::read(&path).unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes);
            let lines: Vec<_> = text.lines().collect();
            eprintln!("---- {} ----\n{}", path.display(), lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}
