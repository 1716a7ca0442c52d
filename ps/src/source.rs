//! The flags that name a table and the tensor that it holds, which both commands take.

use std::path::PathBuf;

use crate::tensor::Tensor;

/// A table, and the tensor that it holds.
#[derive(Debug, clap::Args)]
pub struct Source {
    /// The table that holds the tensor, with row numbers as keys
    #[arg(long, value_name = "NAME", requires_all = ["safetensors", "tensor"])]
    table: Option<String>,
    /// The file that the tensor is in
    #[arg(long, value_name = "FILE", requires = "table")]
    safetensors: Option<PathBuf>,
    /// The tensor: two dimensions, of F32, F16 or BF16
    #[arg(long, value_name = "NAME", requires = "table")]
    tensor: Option<String>,
}

impl Source {
    pub fn open(&self) -> anyhow::Result<Option<(String, Tensor)>> {
        let Self { table: Some(table), safetensors: Some(path), tensor: Some(tensor) } = self else { return Ok(None) };
        Ok(Some((table.clone(), Tensor::open(path, tensor)?)))
    }
}
