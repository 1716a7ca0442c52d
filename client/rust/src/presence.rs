//! A membership for as long as the program holds it, and leaving in good order.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use laneway_ipc::message::Incarnation;
use laneway_protocol::Error;
use laneway_protocol::ops::Condition;

use crate::operation::{self, Operation};
use crate::shared::Shared;

/// How long a member that closes waits for its memory, and for its large replies to be fetched.
const RELEASE: Duration = Duration::from_secs(5);

/// Leaves the transport when it is dropped.
pub(crate) struct Presence {
    pub shared: Arc<Shared>,
    pub incarnation: Incarnation,
    driver: Mutex<Option<JoinHandle<()>>>,
}

impl Presence {
    pub fn new(shared: Arc<Shared>, incarnation: Incarnation, driver: JoinHandle<()>) -> Self {
        Self { shared, incarnation, driver: Mutex::new(Some(driver)) }
    }

    pub fn close(&self) {
        if self.shared.threads.is_forked() {
            // The thread is the parent's, so it can be neither joined nor detached.
            std::mem::forget(self.driver.try_lock().map(|mut driver| driver.take()));
            return;
        }
        let driver = self.driver.lock().unwrap_or_else(PoisonError::into_inner).take();
        // A waker that the driver calls may drop the last handle.
        let driver = driver.filter(|driver| driver.thread().id() != std::thread::current().id());
        if driver.is_some() {
            let released =
                Operation::start(&self.shared, Some(RELEASE), operation::NOTHING, |endpoint, params, now| {
                    endpoint.begin_close(now);
                    endpoint.wait_until(params, Condition::Released, now)
                });
            // What has not come back by then stays lent.
            let _ = released.wait();
        }
        self.shared.lock(|locked, now| locked.close(Error::closed(), now));
        if let Some(driver) = driver {
            let _ = driver.join();
        }
        // The program may keep a handle for long, and nothing sweeps the pool any more.
        self.shared.pool.drop_idle();
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.close();
    }
}
