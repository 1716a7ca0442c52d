//! A listening Unix socket at a path of any length, in a directory that others may write.
//!
//! The socket appears under its name in one step, already listening and with its final mode. No symbolic link inside
//! the directory is followed: a pod that runs as root can put one in its volume.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::UnixListener;

use super::errors::{failed, unless_missing};

const BACKLOG: i32 = 128;
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct PathListener {
    /// Despite its type, this may be a packet socket: accepting is the same for both kinds.
    socket: UnixListener,
    path: PathBuf,
    /// Device and inode of the socket's file. The bound socket keeps the inode from being reused.
    file: (u64, u64),
}

impl PathListener {
    /// Listens at `dir/name`, in place of whatever socket was there. Needs a tokio runtime.
    pub(crate) fn bind(dir: &Path, name: &str, kind: SocketType, mode: u32) -> io::Result<Self> {
        let path = dir.join(name);
        let (socket, file) = bind_at(dir, name, kind, mode).map_err(|e| failed("listen on", &path, e))?;
        Ok(Self { socket: UnixListener::from_std(socket.into())?, path, file })
    }

    /// Whether the path still leads to this socket.
    pub(crate) fn is_in_place(&self) -> bool {
        std::fs::symlink_metadata(&self.path).is_ok_and(|found| (found.dev(), found.ino()) == self.file)
    }

    /// The next connection, non-blocking and close-on-exec. Cancel-safe.
    pub(crate) async fn accept(&self) -> OwnedFd {
        retry_accept(&self.path, || async { Ok(self.socket.accept().await?.0.into_std()?.into()) }).await
    }
}

/// Retries with a pause. After EMFILE the connection is still queued, so an immediate retry would spin.
async fn retry_accept<T, F: Future<Output = io::Result<T>>>(path: &Path, mut accept: impl FnMut() -> F) -> T {
    let mut reported = false;
    loop {
        match accept().await {
            Ok(accepted) => return accepted,
            Err(error) if !reported => {
                tracing::warn!("cannot accept a connection on {}, and will keep trying: {error}", path.display());
                reported = true;
            }
            Err(_) => {}
        }
        tokio::time::sleep(ACCEPT_PAUSE).await;
    }
}

fn bind_at(dir: &Path, name: &str, kind: SocketType, mode: u32) -> io::Result<(OwnedFd, (u64, u64))> {
    let dir = fs::open(dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    // The socket's name until it is ready. The kubelet ignores names that start with a dot.
    let draft = format!(".{name}");
    unless_missing(fs::unlinkat(&dir, &draft, AtFlags::empty()).map_err(Into::into))?;

    let socket = net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    // A socket address holds 108 bytes, fewer than the kubelet's paths need.
    net::bind(&socket, &SocketAddrUnix::new(format!("/proc/self/fd/{}/{draft}", dir.as_raw_fd()))?)?;

    let file = std::fs::File::from(fs::openat(
        &dir,
        &draft,
        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )?);
    let found = file.metadata()?;
    if FileType::from_raw_mode(found.mode()) != FileType::Socket {
        return Err(io::Error::other("another process replaced the socket while it was being made"));
    }
    fs::chmod(format!("/proc/self/fd/{}", file.as_raw_fd()), Mode::from_raw_mode(mode))?;
    net::listen(&socket, BACKLOG)?;
    fs::renameat(&dir, &draft, &dir, name)?;
    Ok((socket, (found.dev(), found.ino())))
}

#[cfg(test)]
mod tests {
    use std::future::ready;
    use std::time::Instant;

    use super::*;

    #[tokio::test]
    async fn running_out_of_descriptors_pauses_and_then_recovers() {
        let mut results = [Err(rustix::io::Errno::MFILE), Err(rustix::io::Errno::MFILE), Ok(7)].into_iter();
        let start = Instant::now();
        let accepted = retry_accept(Path::new("a.sock"), || ready(results.next().unwrap().map_err(Into::into))).await;
        assert_eq!(accepted, 7);
        assert!(start.elapsed() >= 2 * ACCEPT_PAUSE);
    }

    #[tokio::test]
    async fn links_in_the_directory_are_replaced_and_not_followed() {
        let dir = tempfile::tempdir().unwrap();
        let other = dir.path().join("other");
        std::fs::write(&other, "kept").unwrap();
        let mode = other.metadata().unwrap().mode();
        for name in ["a.sock", ".a.sock"] {
            std::os::unix::fs::symlink(&other, dir.path().join(name)).unwrap();
        }

        let listener = PathListener::bind(dir.path(), "a.sock", SocketType::STREAM, 0o666).unwrap();
        assert!(listener.is_in_place());
        assert_eq!(other.metadata().unwrap().mode(), mode);
        assert_eq!(std::fs::read_to_string(other).unwrap(), "kept");
    }
}
