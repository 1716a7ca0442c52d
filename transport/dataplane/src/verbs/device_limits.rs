//! What a device can do, and the faults of its that the provider works around.

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct DeviceLimits {
    pub requests_per_queue: u32,
    pub completions_per_queue: u32,
    pub registration_bytes: u64,
    /// Of type 2B, which any QP of their protection domain can bind.
    pub has_windows: bool,
    /// When it sends requests again, it also repeats the binds behind them, which then fail.
    pub repeats_binds: bool,
    /// It can report success for a read that it has broken off. The QP then fails, so the next request tells.
    pub cuts_reads_short: bool,
    /// The RDMA READs that a QP can have outstanding, and that it can be answering.
    pub reads_issued: u8,
    pub reads_answered: u8,
}
