//! Work requests (WRs), gathered so that one call, and one doorbell, posts them all.
//!
//! A batch is empty again after each post, and keeps its allocation.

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

#[derive(Default)]
pub(super) struct WrBatch {
    sends: Vec<(sys::ibv_send_wr, Sge)>,
    receives: Vec<(sys::ibv_recv_wr, Sge)>,
}

// SAFETY: the pointers in the requests are followed only within one post.
unsafe impl Send for WrBatch {}

impl WrBatch {
    pub fn send(&mut self, id: u64, operation: Operation, bytes: Sge, signalled: bool) {
        // SAFETY: a request is integers and raw pointers, so zeros are valid.
        let mut request: sys::ibv_send_wr = unsafe { mem::zeroed() };
        request.wr_id = id;
        // Some devices take a segment of length zero for one of 2 GiB.
        request.num_sge = (bytes.0.length > 0).into();
        request.send_flags = if signalled { ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 };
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
        self.sends.push((request, bytes));
    }

    pub fn receive(&mut self, id: u64, buffer: Sge) {
        let request = sys::ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: ptr::null_mut(), num_sge: 1 };
        self.receives.push((request, buffer));
    }

    /// Posts the sends, inline where they fit.
    ///
    /// # Safety
    /// The registration of every segment, and the window and registration of every
    /// binding, must last until the request completes or `qp` has stopped.
    pub unsafe fn post_sends(&mut self, qp: &Qp) -> io::Result<()> {
        let mut first = ptr::null_mut();
        for (request, Sge(bytes)) in self.sends.iter_mut().rev() {
            if !(1..=qp.inline).contains(&bytes.length) {
                request.send_flags &= !ibv_send_flags::IBV_SEND_INLINE.0;
            }
            request.next = first;
            request.sg_list = bytes;
            first = request;
        }
        let mut refused = ptr::null_mut();
        // SAFETY: the QP is alive, the list points only into `self.sends`, which is untouched until
        // the call returns, and the caller keeps the segments' memory mapped.
        let status = if first.is_null() { 0 } else { unsafe { sys::ibv_post_send(qp.raw(), first, &mut refused) } };
        self.sends.clear();
        check_status(status)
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
