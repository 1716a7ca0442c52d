//! The Dockerfile's image, built by tests/lab/build-image once for each test process.
//!
//! To skip the build while working on a test, run `tests/lab/build-image DIR` and set `LANEWAY_TEST_IMAGE` to DIR.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::OnceCell;

use crate::{Outcome, command, repository};

/// Enough to compile the workspace, should the target directory be out of date.
const BUILD_LIMIT: Duration = Duration::from_mins(30);

pub struct Image {
    dir: PathBuf,
}

impl Image {
    /// What tests/lab/build-image has written to `dir`.
    pub fn at(dir: PathBuf) -> Self {
        Self { dir }
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.rootfs().join("usr/local/bin").join(name)
    }

    /// For `kube-nodes-up load`.
    pub fn archive(&self) -> PathBuf {
        self.dir.join("image.tar")
    }

    /// The image's files, unpacked.
    pub fn rootfs(&self) -> PathBuf {
        self.dir.join("rootfs")
    }
}

pub async fn get() -> &'static Image {
    static IMAGE: OnceCell<Image> = OnceCell::const_new();
    IMAGE.get_or_init(build).await
}

async fn build() -> Image {
    if let Some(dir) = std::env::var_os("LANEWAY_TEST_IMAGE") {
        let image = Image { dir: std::path::absolute(dir).expect("a directory in LANEWAY_TEST_IMAGE") };
        assert!(image.archive().is_file(), "LANEWAY_TEST_IMAGE: {} is missing", image.archive().display());
        return image;
    }
    let images = std::env::temp_dir().join("laneway-test-images");
    remove_abandoned(&images);
    let dir = images.join(std::process::id().to_string());
    Outcome::within(BUILD_LIMIT, command(repository("tests/lab/build-image")).arg(&dir)).await.success();
    Image { dir }
}

/// A static is never dropped, so each run removes the images of the runs that have ended.
fn remove_abandoned(images: &Path) {
    for entry in std::fs::read_dir(images).into_iter().flatten().flatten() {
        if !Path::new("/proc").join(entry.file_name()).exists() {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}
