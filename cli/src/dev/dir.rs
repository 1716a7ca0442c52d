//! The directory of one `laneway dev`. Only names that `dev` itself makes are ever removed from it.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use laneway_agent::volume::SOCKET_NAME;

const KUBELET: &str = "kubelet";

pub struct Dir {
    root: PathBuf,
    _lock: File,
}

impl Dir {
    /// Takes `path` for this process alone, and clears it of what an earlier run left.
    pub fn claim(path: &Path) -> anyhow::Result<Self> {
        let open = || fs::create_dir_all(path).and_then(|()| Ok((path.canonicalize()?, File::open(path)?)));
        let (root, lock) = open().with_context(|| format!("cannot use {} as --dir", path.display()))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another `laneway dev` is using {}: stop it, or choose another --dir", path.display())
            }
            result => result.with_context(|| format!("cannot lock {}", path.display()))?,
        }
        let dir = Self { root, _lock: lock };
        dir.clear().with_context(|| format!("cannot clear what an earlier run left in {}", path.display()))?;
        Ok(dir)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.root.join("kubeconfig")
    }

    pub fn node(&self, node: usize) -> PathBuf {
        self.root.join(node_name(node))
    }

    pub fn agent_address(&self, node: usize) -> PathBuf {
        self.node(node).join("agent.address")
    }

    pub fn kubelet(&self, node: usize) -> PathBuf {
        self.node(node).join(KUBELET)
    }

    /// The volume's own directory is the driver's, to remove with all that is in it. The user gets a link.
    pub fn volume(&self, node: usize, pod: &str) -> PathBuf {
        self.root.join(volume(node, pod))
    }

    pub fn socket(&self, pod: &str) -> PathBuf {
        self.root.join(pod).join(SOCKET_NAME)
    }

    /// Makes a node's directories. Its volumes are open to all, so the way to them is this user's alone.
    pub fn add_node(&self, node: usize) -> anyhow::Result<()> {
        let kubelet = self.kubelet(node);
        fs::create_dir_all(self.node(node))
            .and_then(|()| fs::DirBuilder::new().recursive(true).mode(0o700).create(&kubelet))
            .with_context(|| format!("cannot create {}", kubelet.display()))
    }

    pub fn link(&self, node: usize, pod: &str) -> anyhow::Result<()> {
        self.unlink(pod);
        let socket = self.socket(pod);
        fs::create_dir_all(self.root.join(pod))
            .and_then(|()| symlink(Path::new("..").join(volume(node, pod)).join(SOCKET_NAME), &socket))
            .with_context(|| format!("cannot create {}", socket.display()))
    }

    pub fn unlink(&self, pod: &str) {
        let socket = self.socket(pod);
        if fs::read_link(&socket).is_ok_and(|target| target.iter().nth(2).is_some_and(|part| part == KUBELET)) {
            let _ = fs::remove_file(socket);
            let _ = fs::remove_dir(self.root.join(pod));
        }
    }

    /// Removes all that speaks of running processes. Logs stay.
    fn clear(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.root)? {
            let Ok(name) = entry?.file_name().into_string() else { continue };
            self.unlink(&name);
            if let Some(node) = name.strip_prefix("node-").and_then(|number| number.parse().ok()) {
                unless_missing(fs::remove_file(self.node(node).join("agent.pid")))?;
                unless_missing(fs::remove_file(self.agent_address(node)))?;
                unless_missing(fs::remove_dir_all(self.kubelet(node)))?;
            }
        }
        unless_missing(fs::remove_file(self.root.join("operator.pid")))?;
        // Someone may have named a directory that holds a real cluster's credentials.
        match fs::read_to_string(self.kubeconfig()) {
            Ok(text) if text.contains(super::api::CONTEXT) => fs::remove_file(self.kubeconfig()),
            Ok(_) => Err(io::Error::other("its kubeconfig was not written by `laneway dev`; choose another --dir")),
            Err(error) => unless_missing(Err(error)),
        }
    }
}

impl Drop for Dir {
    fn drop(&mut self) {
        let _ = self.clear();
    }
}

pub fn node_name(node: usize) -> String {
    format!("node-{node}")
}

fn volume(node: usize, pod: &str) -> PathBuf {
    [&node_name(node), KUBELET, "pods", pod].iter().collect()
}

/// Writes a file that only this user can read, and that no reader ever sees in part.
pub fn write_private(path: &Path, text: &str) -> anyhow::Result<()> {
    let draft = path.with_added_extension("new");
    let write = || {
        unless_missing(fs::remove_file(&draft))?;
        OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?.write_all(text.as_bytes())?;
        fs::rename(&draft, path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
