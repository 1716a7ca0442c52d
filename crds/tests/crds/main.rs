//! The crate's behaviour, through its public functions.

mod config;
mod digest;
mod generated;
mod manifest;
mod select;

use std::path::{Path, PathBuf};

use laneway_crds::{Config, resolve};

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// The names and contents of a directory's files.
fn fixtures(directory: &str) -> Vec<(String, String)> {
    let read = |entry: std::io::Result<std::fs::DirEntry>| {
        let entry = entry.unwrap();
        (entry.file_name().into_string().unwrap(), std::fs::read_to_string(entry.path()).unwrap())
    };
    let files: Vec<_> = std::fs::read_dir(repository(directory)).unwrap().map(read).collect();
    assert!(!files.is_empty(), "{directory} is empty");
    files
}

/// What `laneway validate` does with a manifest of one Transport.
fn validate(text: impl AsRef<[u8]>) -> Result<Config, String> {
    let transports = laneway_crds::manifest::transports(text.as_ref()).map_err(|error| error.to_string())?;
    assert_eq!(transports.len(), 1);
    resolve(&transports[0].spec).map_err(|error| error.to_string())
}

/// A Transport whose spec has these fields, in YAML's flow style.
fn transport(fields: &str) -> String {
    format!("apiVersion: laneway.dev/v1alpha1\nkind: Transport\nmetadata: {{name: t}}\nspec: {{{fields}}}\n")
}

/// The settings of a one-role Transport with these further fields.
fn config(fields: &str) -> Config {
    validate(transport(&format!("roles: [{{name: a, selector: {{}}}}], {fields}"))).unwrap()
}
