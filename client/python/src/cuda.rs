//! Where a Python object's bytes lie on a GPU.
#![allow(unsafe_code)]

use std::os::fd::{IntoRawFd, RawFd};

use laneway::{CudaMemory, ErrorKind};
use laneway_cuda::Producer;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::dlpack::count_in_a_row;
use crate::errors::Failure;
use crate::gil;

pub struct GpuTensor {
    address: u64,
    len: usize,
    pub is_read_only: bool,
    producer: Producer,
}

impl GpuTensor {
    pub fn of(tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        gil::calling_python(|| {
            if tensor.getattr_opt("is_cuda")?.is_some_and(|flag| flag.extract().unwrap_or(false)) {
                return Self::of_torch(tensor);
            }
            let Some(interface) = tensor.getattr_opt("__cuda_array_interface__")? else {
                return Err(PyTypeError::new_err(format!(
                    "register takes GPU memory, and this {} has no __cuda_array_interface__: the host's memory needs \
                     no registering",
                    tensor.get_type().name()?
                )));
            };
            Self::of_interface(&interface)
        })
    }

    /// PyTorch gives no interface for fp8 or for a tensor that requires grad, and no DLPack tensor for another device
    /// than the current one.
    fn of_torch(tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        if tensor.getattr("layout")?.str()? != "torch.strided" {
            return Err(PyValueError::new_err("the tensor is not dense: pass tensor.to_dense()"));
        }
        let shape: Vec<i64> = tensor.getattr("shape")?.extract()?;
        let strides: Vec<i64> = tensor.call_method0("stride")?.extract()?;
        Ok(Self {
            address: tensor.call_method0("data_ptr")?.extract()?,
            len: len(count_in_a_row(&shape, &strides), tensor.call_method0("element_size")?.extract()?)?,
            is_read_only: false,
            producer: Producer::WholeDevice,
        })
    }

    fn of_interface(interface: &Bound<'_, PyAny>) -> PyResult<Self> {
        let optional =
            |key| interface.call_method1("get", (key,)).map(|value| Some(value).filter(|value| !value.is_none()));
        if optional("mask")?.is_some() {
            return Err(PyValueError::new_err("the tensor has a mask, which cannot be transferred"));
        }
        let kind: String = interface.get_item("typestr")?.extract()?;
        let item = kind.get(2..).and_then(|size| size.split('[').next()?.parse::<i64>().ok()).filter(|&size| size > 0);
        let item =
            item.ok_or_else(|| PyValueError::new_err(format!("the tensor's typestr, {kind:?}, gives no size")))?;
        // Its strides are in bytes, so an element counts as one more axis.
        let mut shape: Vec<i64> = interface.get_item("shape")?.extract()?;
        shape.push(item);
        let strides: Vec<i64> = optional("strides")?.map_or(Ok(Vec::new()), |strides| strides.extract())?;
        let (address, is_read_only) = interface.get_item("data")?.extract()?;
        let producer = match (optional("version")?.map_or(Ok(0), |version| version.extract())?, optional("stream")?) {
            (..3, _) => Producer::WholeDevice,
            (_, Some(stream)) => Producer::Stream(stream.extract()?),
            (_, None) => Producer::None,
        };
        Ok(Self { address, len: len(count_in_a_row(&shape, &strides), 1)?, is_read_only, producer })
    }

    /// Waits for the work that produces it. `owner` must keep the tensor alive.
    pub fn into_memory(self, py: Python<'_>, owner: impl Send + Sync + 'static) -> PyResult<CudaMemory> {
        let memory = gil::without_gil(py, || {
            // SAFETY: the tensor has said that these are its bytes, and the owner keeps it.
            let memory = unsafe { CudaMemory::new(self.address, self.len, owner) }?;
            memory.wait_for(self.producer).map(|()| memory)
        });
        memory.map_err(|error| unsupported(py, &error))
    }
}

fn len(count: Option<i64>, item: i64) -> PyResult<usize> {
    let len = count.and_then(|count| usize::try_from(count.checked_mul(item)?).ok());
    len.ok_or_else(|| {
        PyValueError::new_err("the tensor is not contiguous: register a contiguous one, and copy between the two")
    })
}

fn unsupported(py: Python<'_>, error: &laneway_cuda::Error) -> PyErr {
    Failure::new(ErrorKind::Unsupported, error.to_string()).raise(py)
}

/// The dma-buf that Member.register would give to the agent, and the tensor's start and size in it.
#[pyfunction]
pub fn dma_buf_of(tensor: &Bound<'_, PyAny>) -> PyResult<(RawFd, usize, usize)> {
    let py = tensor.py();
    let (fd, range) = GpuTensor::of(tensor)?.into_memory(py, ())?.dma_buf().map_err(|error| unsupported(py, &error))?;
    Ok((fd.into_raw_fd(), range.start, range.len()))
}

/// The PCI address of "cuda:N". A name that is no GPU of this process raises ValueError.
#[pyfunction]
pub fn pci_address(py: Python<'_>, name: &str) -> PyResult<String> {
    laneway::internal::gpu_address(name).map_err(|error| match error.kind() {
        ErrorKind::Denied => PyValueError::new_err(error.to_string()),
        _ => Failure::from(error).raise(py),
    })
}
