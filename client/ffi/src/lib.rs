//! Internal to Laneway: what the C API and the NIXL backend share.

mod memory;

use std::any::Any;
use std::ptr::NonNull;

use tracing::level_filters::LevelFilter;

pub use self::memory::host_memory;

/// `len` items at `start`, which may be null if there are none. `None` if that cannot be an array.
///
/// # Safety
/// Otherwise the items must be valid, and stay unchanged, for `'a`.
#[allow(unsafe_code)]
pub unsafe fn slice<'a, T>(start: *const T, len: usize) -> Option<&'a [T]> {
    if len == 0 {
        return Some(&[]);
    }
    std::alloc::Layout::array::<T>(len).ok()?;
    let start = NonNull::new(start.cast_mut()).filter(|start| start.is_aligned())?;
    // SAFETY: it is aligned, not null and not too long, and the caller vouches for the rest.
    Some(unsafe { NonNull::slice_from_raw_parts(start, len).as_ref() })
}

pub fn panic_text(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    format!("Laneway has a bug, and panicked: {}", text.unwrap_or("?"))
}

/// Logs at the level in `LANEWAY_LOG`, by default `warn`. Each shared library has its own copy of `tracing`, so the
/// program's is not affected.
pub fn log_to_stderr() {
    let level = std::env::var("LANEWAY_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::WARN);
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_max_level(level).with_writer(std::io::stderr);
    // It would report a closed standard error there, and panic.
    let subscriber = subscriber.log_internal_errors(false);
    // It fails only if it has been done.
    let _ = tracing::subscriber::set_global_default(subscriber.finish());
}
