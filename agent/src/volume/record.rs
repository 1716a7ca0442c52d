//! What the agent remembers of each volume across its restarts: one small JSON file, replaced in one step.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::errors::{failed, unless_missing};
use super::pod::PodRef;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub target: PathBuf,
    pub pod: PodRef,
}

/// Fields may be added under one version. The version rises only when an older agent would misread the record.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    volume: T,
}

pub(super) struct Records {
    dir: PathBuf,
}

impl Records {
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&dir).map_err(|e| failed("create", &dir, e))?;
        Ok(Self { dir })
    }

    /// Every record that can be read. The others are reported, and stay until their volume is unpublished.
    pub fn load(&self) -> io::Result<Vec<Record>> {
        let mut records = Vec::new();
        for entry in fs::read_dir(&self.dir).map_err(|e| failed("list", &self.dir, e))? {
            let path = entry?.path();
            if path.extension().is_none_or(|extension| extension != "json") {
                continue;
            }
            match read(&path) {
                Ok(record) => records.push(record),
                Err(error) => tracing::warn!(
                    "cannot read the volume record {}: {error}; its pod has no socket until it is created again",
                    path.display()
                ),
            }
        }
        Ok(records)
    }

    pub fn save(&self, record: &Record) -> io::Result<()> {
        let path = self.path(&record.target);
        let write = || {
            let draft = self.dir.join("draft");
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec(&Versioned { version: VERSION, volume: record })?)?;
            file.sync_all()?;
            fs::rename(draft, &path)?;
            File::open(&self.dir)?.sync_all()
        };
        write().map_err(|e| failed("write", &path, e))
    }

    /// Whether there is a record for `target`, readable or not.
    pub fn holds(&self, target: &Path) -> bool {
        self.path(target).exists()
    }

    pub fn remove(&self, target: &Path) -> io::Result<()> {
        let path = self.path(target);
        unless_missing(fs::remove_file(&path)).map_err(|e| failed("remove", &path, e))
    }

    fn path(&self, target: &Path) -> PathBuf {
        let hash = Sha256::digest(target.as_os_str().as_bytes());
        let name: String = hash.iter().take(16).map(|byte| format!("{byte:02x}")).collect();
        self.dir.join(name + ".json")
    }
}

fn read(path: &Path) -> io::Result<Record> {
    let Versioned { version, volume } = serde_json::from_slice(&fs::read(path)?)?;
    if version != VERSION {
        return Err(io::Error::other(format!("it has version {version}, and this agent reads version {VERSION}")));
    }
    Ok(serde_json::from_value(volume)?)
}
