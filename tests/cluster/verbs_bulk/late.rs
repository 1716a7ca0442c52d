//! A peer is held back until an operation has given its memory back. That is refilled, and the peer released.
//! The new bytes must be neither changed nor read, and calls made meanwhile must finish.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::ensure;
use laneway_tests::wait;
use rustix::process::Signal;

use super::member::{BLANK, LARGE, NEW, OLD, Order, Work};
use super::pair::{Member, Pair};

const SOON: Option<Duration> = Some(Duration::from_millis(300));

#[derive(Clone, Copy, Debug)]
enum Hold {
    /// All that its guest sends is kept, and delivered on release.
    Packets,
    /// Its agent is stopped, while its device goes on acknowledging. Only so can a window be invalidated.
    Agent,
    /// What its guest sends leaves so slowly that a transfer which has begun is still under way.
    Trickle,
}

impl Hold {
    /// Runs `work` while `member` is held back, with other calls in flight both ways.
    async fn during(self, pair: &Pair<'_>, member: &Member<'_>, work: impl Future<Output = ()>) {
        let agent = pair.cluster.agent(member.node);
        match self {
            // netem parts a packet from its queue pair, which Soft-RoCE could not destroy otherwise.
            Self::Packets => {
                let netem = ("add", "root handle 1: netem limit 100000 delay 100us");
                member.qdisc(&[netem, ("add", "parent 1:1 handle 2: plug limit 100000000")]).await;
            }
            Self::Agent => member.guest.signal(agent, Signal::STOP).await,
            Self::Trickle => member.throttle(LARGE as u64 / 6).await,
        }
        work.await;
        both(pair, Order::StartEchoes).await;
        match self {
            Self::Packets => {
                member.qdisc(&[("change", "parent 1:1 handle 2: plug release_indefinite")]).await;
                member.clear().await;
            }
            Self::Agent => member.guest.signal(agent, Signal::CONT).await,
            Self::Trickle => {
                member.qdisc(&[("change", "root netem limit 100000 rate 10gbit")]).await;
                member.clear().await;
            }
        }
        both(pair, Order::FinishEchoes).await;
        pair.ready().await;
    }
}

async fn both(pair: &Pair<'_>, order: Order) {
    tokio::join!(pair.owner.order(order.clone()), pair.user.order(order));
}

/// Gives the two buffers these bytes, and exports the owner's. The user's lanes then hold keys to it, so
/// what they do next goes straight to the device.
async fn prepare(pair: &Pair<'_>, owners: u8, users: u8) -> Vec<u8> {
    let Pair { owner, user, .. } = pair;
    tokio::join!(owner.order(Order::Alloc(LARGE, owners)), user.order(Order::Alloc(LARGE, users)), pair.ready());
    let handle: Vec<u8> = owner.ask(Order::Export).await;
    user.complete(Work::Read(handle.clone())).await;
    assert_eq!(user.look().await, [owners].into());
    tokio::join!(user.order(Order::Fill(users)), owner.order(Order::StartEchoes));
    owner.order(Order::FinishEchoes).await;
    handle
}

/// Waits for what `member` started to end as `expected`, and refills its buffer.
async fn refill_after(member: &Member<'_>, expected: &str) {
    let outcome = member.outcome().await;
    // An agent that gets no processor cannot confirm in time. The buffer is free by now all the same.
    assert!(outcome == expected || outcome == "Unfenced", "it ended with {outcome}, not {expected}");
    member.order(Order::Fill(NEW)).await;
}

async fn only_one_has_the_new_bytes(pair: &Pair<'_>, refilled: &Member<'_>, other: &Member<'_>) {
    let (own, others) = tokio::join!(refilled.look(), other.look());
    assert_eq!(own, [NEW].into(), "the refilled buffer was changed");
    assert!(!others.contains(&NEW), "the refilled buffer was read");
    if !pair.has_windows() {
        pair.assert_windows_as_configured().await;
    }
}

async fn time_out(pair: &Pair<'_>, work: Work) {
    let Pair { owner, user, .. } = pair;
    pair.assert_windows_as_configured().await;
    let held = async {
        user.order(Order::Start(work, SOON)).await;
        refill_after(user, "Timeout").await;
    };
    Hold::Packets.during(pair, owner, held).await;
    only_one_has_the_new_bytes(pair, user, owner).await;
    owner.complete(Work::Revoke).await;
}

pub async fn a_read_that_timed_out_leaves_its_refilled_buffer_alone(pair: &Pair<'_>) {
    time_out(pair, Work::Read(prepare(pair, OLD, BLANK).await)).await;
}

pub async fn a_write_that_timed_out_sends_none_of_its_refilled_buffer(pair: &Pair<'_>) {
    time_out(pair, Work::Write(prepare(pair, BLANK, OLD).await)).await;
}

async fn revoke_under(pair: &Pair<'_>, hold: Hold, work: Work) {
    let Pair { owner, user, .. } = pair;
    let held = async {
        user.begin(work).await;
        owner.begin(Work::Revoke).await;
        refill_after(owner, "Done").await;
    };
    hold.during(pair, user, held).await;
    assert_eq!(user.outcome().await, "Revoked", "with a hold on the {hold:?}");
    only_one_has_the_new_bytes(pair, owner, user).await;
}

pub async fn a_late_write_never_reaches_a_revoked_export(pair: &Pair<'_>) {
    for hold in [Hold::Packets, Hold::Agent] {
        revoke_under(pair, hold, Work::Write(prepare(pair, BLANK, OLD).await)).await;
    }
}

pub async fn a_late_read_sees_nothing_of_a_revoked_export(pair: &Pair<'_>) {
    for hold in [Hold::Packets, Hold::Agent] {
        revoke_under(pair, hold, Work::Read(prepare(pair, OLD, BLANK).await)).await;
    }
}

pub async fn a_large_call_that_timed_out_sends_none_of_its_reused_memory(pair: &Pair<'_>) {
    // More than a queue pair asks for at once, so the callee has yet to ask for the end when the call times out.
    const BODY: usize = 3 * LARGE;
    let Pair { owner, user, .. } = pair;
    for (hold, member) in [(Hold::Trickle, user), (Hold::Agent, owner)] {
        tokio::join!(user.order(Order::Alloc(LARGE, BLANK)), pair.ready());
        user.complete(Work::Call(BODY)).await;
        let held = async {
            user.order(Order::Start(Work::Call(BODY), Some(Duration::from_secs(1)))).await;
            refill_after(user, "Timeout").await;
            wait::until("the body to be free", async || {
                let [exports] = user.metrics(["exports"]).await;
                ensure!(exports == 0, "the caller has {exports} exports");
                Ok(())
            })
            .await;
            // The pool gives out the first range that fits, which is where the body was.
            user.order(Order::Alloc(BODY, NEW)).await;
        };
        hold.during(pair, member, held).await;
        assert_eq!(user.look().await, [NEW].into());
        assert_eq!(owner.ask::<BTreeSet<u8>>(Order::Noted).await, [OLD].into());
    }
}

pub async fn a_large_reply_that_was_cancelled_leaves_its_refilled_buffer_alone(pair: &Pair<'_>) {
    let Pair { owner, user, .. } = pair;
    tokio::join!(user.order(Order::Alloc(LARGE, BLANK)), pair.ready());
    let held = async {
        user.order(Order::Interrupt(Work::Call(1))).await;
        refill_after(user, "Cancelled").await;
    };
    Hold::Trickle.during(pair, owner, held).await;
    assert_eq!(user.look().await, [NEW].into());
}
