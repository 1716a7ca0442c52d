//! Reads the rows of one tensor from a safetensors file, a few at a time, so
//! that a shard needs memory only for those that it keeps.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::store::MAX_DIM;

/// The format's own limit.
const MAX_HEADER: usize = 100_000_000;

#[derive(Debug)]
pub struct Tensor {
    path: PathBuf,
    file: File,
    dtype: Dtype,
    /// Where the first row is in the file.
    start: u64,
    rows: u64,
    dim: u32,
}

impl Tensor {
    pub fn open(path: &Path, name: &str) -> anyhow::Result<Self> {
        let shown = path.display();
        let file = File::open(path).with_context(|| format!("cannot open {shown}"))?;
        let (data, metadata) = read_header(&file).with_context(|| format!("cannot read {shown} as safetensors"))?;
        let Some(info) = metadata.info(name) else {
            bail!("{shown} has no tensor {name:?}. It has:{}", list(&metadata));
        };
        let (&[rows, dim], Dtype::F32 | Dtype::F16 | Dtype::BF16) = (&info.shape[..], info.dtype) else {
            bail!(
                "tensor {name:?} is {:?} {:?}, but a table needs two dimensions of F32, F16 or BF16. {shown} has:{}",
                info.dtype,
                info.shape,
                list(&metadata)
            );
        };
        let Ok(dim @ 1..=MAX_DIM) = u32::try_from(dim) else {
            bail!("tensor {name:?} has rows of {dim} values, but a table's have 1 to {MAX_DIM}");
        };
        let start = data + info.data_offsets.0 as u64;
        Ok(Self { path: path.into(), file, dtype: info.dtype, start, rows: rows as u64, dim })
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn dim(&self) -> u32 {
        self.dim
    }

    /// All the row numbers, `size` at a time.
    pub fn batches(&self, size: usize) -> impl Iterator<Item = Range<u64>> {
        (0..self.rows).step_by(size).map(move |first| first..self.rows.min(first + size as u64))
    }

    /// The values of those rows. Widening to `f32` is exact.
    pub fn read(&self, rows: Range<u64>) -> anyhow::Result<Vec<f32>> {
        let row_bytes = u64::from(self.dim) * self.dtype.bitsize() as u64 / 8;
        let mut bytes = vec![0; usize::try_from((rows.end - rows.start) * row_bytes)?];
        let read = self.file.read_exact_at(&mut bytes, self.start + rows.start * row_bytes);
        read.with_context(|| format!("cannot read rows {rows:?} from {}", self.path.display()))?;
        let halves = bytes.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half));
        Ok(match self.dtype {
            Dtype::F16 => halves.map(widen_f16).collect(),
            Dtype::BF16 => halves.map(|half| f32::from_bits(u32::from(half) << 16)).collect(),
            _ => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
        })
    }
}

/// Where the data starts, and what it holds. Every tensor of the result lies within the file.
fn read_header(file: &File) -> anyhow::Result<(u64, Metadata)> {
    let mut length = [0; 8];
    file.read_exact_at(&mut length, 0).context("it has no header")?;
    let length = usize::try_from(u64::from_le_bytes(length)).ok().filter(|&length| length <= MAX_HEADER);
    let mut header = vec![0; length.context("it does not start with the length of a header")?];
    file.read_exact_at(&mut header, 8).context("it ends within its header")?;
    // Deserializing checks each tensor's offsets against its shape.
    let metadata: Metadata = serde_json::from_slice(&header).context("its header is not valid")?;

    let data = 8 + header.len() as u64;
    let has = file.metadata()?.len();
    let needs = data.saturating_add(metadata.data_len() as u64);
    ensure!(has >= needs, "it has {has} bytes of the {needs} that its header describes; fetch it again");
    Ok((data, metadata))
}

fn list(metadata: &Metadata) -> String {
    let tensors = metadata.tensors().into_iter();
    let mut lines: Vec<_> =
        tensors.map(|(name, info)| format!("\n  {name}  {:?} {:?}", info.dtype, info.shape)).collect();
    lines.sort();
    if lines.is_empty() { " no tensors".into() } else { lines.concat() }
}

fn widen_f16(half: u16) -> f32 {
    let sign = u32::from(half >> 15);
    let exponent = u32::from((half >> 10) & 0x1f);
    let fraction = half & 0x3ff;
    let magnitude = match exponent {
        0 => (f32::from(fraction) / 16_777_216.0).to_bits(),
        0x1f => (0xff << 23) | (u32::from(fraction) << 13),
        _ => ((exponent + 127 - 15) << 23) | (u32::from(fraction) << 13),
    };
    f32::from_bits((sign << 31) | magnitude)
}

#[cfg(test)]
pub mod tests {
    use safetensors::tensor::TensorView;
    use tempfile::NamedTempFile;
    use zerocopy::IntoBytes;

    use super::*;

    /// A file with the tensor "weight", after a tensor "bias" of one dimension.
    pub fn file_with(dtype: Dtype, shape: &[usize], data: &[u8]) -> NamedTempFile {
        let bias = TensorView::new(Dtype::F32, vec![3], &[0; 12]).unwrap();
        let weight = TensorView::new(dtype, shape.into(), data).unwrap();
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, safetensors::serialize([("bias", bias), ("weight", weight)], None).unwrap()).unwrap();
        file
    }

    fn refusal(file: &NamedTempFile, name: &str) -> String {
        format!("{:#}", Tensor::open(file.path(), name).unwrap_err())
    }

    #[test]
    fn batches_cover_every_row_once() {
        let file = file_with(Dtype::F32, &[3, 2], [1f32, 2., 3., 4., 5., 6.].as_bytes());
        let tensor = Tensor::open(file.path(), "weight").unwrap();
        let batches: Vec<_> = tensor.batches(2).map(|rows| tensor.read(rows).unwrap()).collect();
        assert_eq!(batches, [vec![1., 2., 3., 4.], vec![5., 6.]]);
    }

    #[test]
    fn half_precision_widens_exactly() {
        let read = |dtype, halves: [u16; 4]| {
            Tensor::open(file_with(dtype, &[2, 2], halves.as_bytes()).path(), "weight").unwrap().read(0..2).unwrap()
        };
        assert_eq!(read(Dtype::F16, [0xc100, 0x7bff, 1, 0x7c00]), [-2.5, 65504., 1. / 16_777_216., f32::INFINITY]);
        assert_eq!(read(Dtype::BF16, [0xc020, 0x3f80, 0, 0x7f80]), [-2.5, 1., 0., f32::INFINITY]);
    }

    #[test]
    fn a_tensor_that_will_not_do_is_refused_with_a_list_of_those_there_are() {
        let file = file_with(Dtype::I8, &[2, 2], &[0; 4]);
        for (name, why) in [("wieght", "has no tensor"), ("bias", "is F32 [3], but"), ("weight", "is I8 [2, 2], but")] {
            let text = refusal(&file, name);
            assert!(text.contains(why) && text.ends_with("\n  bias  F32 [3]\n  weight  I8 [2, 2]"), "{text}");
        }
        assert!(refusal(&file_with(Dtype::F32, &[2, 0], &[]), "weight").contains("rows of 0 values"));
    }

    #[test]
    fn a_damaged_file_is_refused_when_it_is_opened() {
        let file = file_with(Dtype::F32, &[1, 1], &[0; 4]);
        let whole = std::fs::read(&file).unwrap();
        let mut damaged: Vec<_> = (0..whole.len()).map(|len| whole[..len].to_vec()).collect();
        damaged.push(b"<!doctype html>".into());
        let header = br#"{"weight":{"dtype":"F32","shape":[9,9],"data_offsets":[0,4]}}"#;
        damaged.push([(header.len() as u64).as_bytes(), header, &[0; 4]].concat());
        for bytes in damaged {
            std::fs::write(&file, bytes).unwrap();
            assert!(refusal(&file, "weight").contains("as safetensors"));
        }
    }
}
