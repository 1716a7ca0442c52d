//! Work requests (WRs). They are chained, so that one call, and one doorbell, posts many.

use std::{io, mem, ptr};

use laneway_engine::frame::RemoteKey;
use rdma_sys as sys;
use rdma_sys::{ibv_send_flags, ibv_wr_opcode};

use super::ffi::check_status;
use super::memory_registration::Sge;
use super::memory_window::Binding;
use super::queue_pair::Qp;

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Send,
    WriteWithImmediate {
        to: RemoteKey,
        immediate: u32,
    },
    /// `mapped` if this process can read the bytes.
    Write {
        to: RemoteKey,
        mapped: bool,
    },
    Read(RemoteKey),
    /// If `fenced`, it waits for the reads ahead of it.
    Bind {
        binding: Binding,
        fenced: bool,
    },
    Invalidate {
        rkey: u32,
    },
}

/// A request for the send queue, in the form that the device's library takes.
pub(super) struct SendRequest {
    request: sys::ibv_send_wr,
    bytes: Sge,
}

// SAFETY: the pointers in a request are followed only within one post.
unsafe impl Send for SendRequest {}

impl SendRequest {
    /// It is filled in where it lies, since it is large.
    // SAFETY: a request is integers and raw pointers, so zeros are valid.
    pub const BLANK: Self = unsafe { mem::zeroed() };

    pub fn new(operation: Operation, bytes: Sge) -> Self {
        let mut request = Self::BLANK;
        request.set(operation, bytes);
        request
    }

    /// For a request that is blank.
    #[inline(always)]
    pub fn set(&mut self, operation: Operation, bytes: Sge) {
        self.set_bytes(bytes);
        let request = &mut self.request;
        let rdma = |RemoteKey { address, rkey }| sys::rdma_t { remote_addr: address, rkey };
        match operation {
            Operation::Send => request.opcode = ibv_wr_opcode::IBV_WR_SEND,
            Operation::WriteWithImmediate { to, immediate } => {
                request.opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
                request.wr.rdma = rdma(to);
                request.imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
            }
            Operation::Write { to, .. } => {
                request.opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE;
                request.wr.rdma = rdma(to);
            }
            Operation::Read(from) => {
                request.opcode = ibv_wr_opcode::IBV_WR_RDMA_READ;
                request.wr.rdma = rdma(from);
            }
            Operation::Bind { binding: Binding(binding), fenced } => {
                request.send_flags |= if fenced { ibv_send_flags::IBV_SEND_FENCE.0 } else { 0 };
                request.opcode = ibv_wr_opcode::IBV_WR_BIND_MW;
                request.bind_mw_tso_union.bind_mw = binding;
            }
            Operation::Invalidate { rkey } => {
                request.opcode = ibv_wr_opcode::IBV_WR_LOCAL_INV;
                request.imm_data_invalidated_rkey_union.invalidated_rkey = rkey;
            }
        }
        // It is the CPU that copies inline bytes. Posting takes this back if they do not fit.
        if let Operation::Send | Operation::WriteWithImmediate { .. } | Operation::Write { mapped: true, .. } =
            operation
        {
            request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
    }

    #[inline]
    pub fn set_bytes(&mut self, bytes: Sge) {
        self.bytes = bytes;
        // Some devices take a segment of length zero for one of 2 GiB.
        self.request.num_sge = (bytes.0.length > 0).into();
    }

    #[inline]
    pub fn label(&mut self, id: u64, signalled: bool) -> &mut Self {
        self.request.wr_id = id;
        self.request.send_flags |= if signalled { ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 };
        self
    }
}

/// Posts the requests, inline where they fit.
///
/// # Safety
/// The registration of every segment, and the window and registration of every
/// binding, must last until the request completes or `qp` has stopped.
#[inline(always)]
pub(super) unsafe fn post_sends<'a>(
    qp: &Qp,
    requests: impl IntoIterator<Item = &'a mut SendRequest>,
) -> io::Result<()> {
    let mut first: *mut sys::ibv_send_wr = ptr::null_mut();
    let mut link = &raw mut first;
    for SendRequest { request, bytes: Sge(bytes) } in requests {
        if bytes.length.wrapping_sub(1) >= qp.inline {
            request.send_flags &= !ibv_send_flags::IBV_SEND_INLINE.0;
        }
        request.sg_list = bytes;
        let request = ptr::from_mut(request);
        // SAFETY: the link is `first`, or lies in the request before, and all are borrowed until this function returns.
        unsafe {
            link.write(request);
            link = &raw mut (*request).next;
        }
    }
    let mut refused = ptr::null_mut();
    // SAFETY: the QP is alive, the chain ends with a request that was blank and is posted for the first time, and the
    // caller keeps the segments' memory mapped.
    check_status(if first.is_null() { 0 } else { unsafe { sys::ibv_post_send(qp.raw(), first, &mut refused) } })
}

/// It is empty again after each post, and keeps its allocation.
#[derive(Default)]
pub(super) struct ReceiveBatch {
    receives: Vec<(sys::ibv_recv_wr, Sge)>,
}

// SAFETY: the pointers in the requests are followed only within one post.
unsafe impl Send for ReceiveBatch {}

impl ReceiveBatch {
    pub fn receive(&mut self, id: u64, buffer: Sge) {
        let request = sys::ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: ptr::null_mut(), num_sge: 1 };
        self.receives.push((request, buffer));
    }

    /// # Safety
    /// The registration of every buffer must outlive `qp`, and nobody may touch a
    /// buffer until its completion.
    pub unsafe fn post_receives(&mut self, qp: &Qp) -> io::Result<()> {
        let mut first = ptr::null_mut();
        for (request, Sge(buffer)) in self.receives.iter_mut().rev() {
            request.next = first;
            request.sg_list = buffer;
            first = request;
        }
        let mut refused = ptr::null_mut();
        // SAFETY: the QP is alive, the list points only into `self.receives`, which is untouched until
        // the call returns, and the caller leaves the buffers to the device.
        let status = if first.is_null() { 0 } else { unsafe { sys::ibv_post_recv(qp.raw(), first, &mut refused) } };
        self.receives.clear();
        check_status(status)
    }
}
