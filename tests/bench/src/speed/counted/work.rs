//! What runs under callgrind, which counts only within the functions whose names begin with `counted_`.

use std::hint::black_box;
use std::task::Poll;
use std::time::Duration;

use anyhow::{bail, ensure};
use laneway::{Access, Operation, Peer, Reply};

use super::ends::{End, ROLE};

pub const PAGES: u32 = 4096;
pub const IN_FLIGHT: u32 = 250;
const PAGE: usize = 16 << 10;
/// The library has news once for each 16 MiB, which take the worker this many passes.
const PASSES_FOR_A_LOOK: usize = 8;

#[inline(never)]
fn counted_pass(end: &mut End) {
    end.worker.run_once();
    black_box(end);
}

#[inline(never)]
fn counted_library<T>(step: impl FnOnce() -> T) -> T {
    black_box(step())
}

/// `work` is `call`, `packed`, `read` or `write`.
pub fn run(work: &str, times: u32) -> anyhow::Result<()> {
    let mut ends = End::pair()?;
    let result = match work {
        "call" => calls(&mut ends, times),
        "packed" => packed_calls(&mut ends, times),
        _ => transfers(&mut ends, work == "write", times),
    };
    // To leave in good order, a member needs its worker to go on.
    std::mem::forget(ends);
    result
}

/// Nothing of this is counted.
fn prepare<T>(ends: &mut [End; 2], operation: Operation<T>) -> Result<T, laneway::Error> {
    while !operation.is_done() {
        for end in &mut *ends {
            end.worker.run_once();
        }
        std::thread::yield_now();
    }
    operation.wait()
}

fn connect(ends: &mut [End; 2]) -> anyhow::Result<Peer> {
    let finding = ends[0].member.peer(ROLE, 1);
    let peer = prepare(ends, finding)?;
    prepare(ends, peer.send(0, &[]))?;
    Ok(peer)
}

fn calls(ends: &mut [End; 2], calls: u32) -> anyhow::Result<()> {
    let peer = connect(ends)?;
    let [caller, server] = ends;
    let requests = server.member.requests();
    let body = [7; 64];
    for _ in 0..calls {
        let call = counted_library(|| peer.call(0, &body));
        counted_pass(caller);
        counted_pass(server);
        counted_library(|| match requests.recv_timeout(Duration::ZERO) {
            Poll::Ready(Some(request)) => Ok(request.reply(&body)?),
            _ => bail!("a request has not arrived"),
        })?;
        counted_pass(server);
        counted_pass(caller);
        ensure!(counted_library(|| call.wait().is_ok_and(|reply| *reply == body)), "a reply is wrong");
    }
    Ok(())
}

fn packed_calls(ends: &mut [End; 2], calls: u32) -> anyhow::Result<()> {
    let peer = connect(ends)?;
    let requests = ends[1].member.requests();
    let body = [7; 64];
    let mut in_flight = Vec::new();
    for _ in 0..calls / IN_FLIGHT {
        counted_library(|| in_flight.extend((0..IN_FLIGHT).map(|_| peer.call(0, &body))));
        // They are answered in order.
        while !counted_library(|| in_flight.last().is_some_and(Operation::is_done)) {
            ends.iter_mut().for_each(counted_pass);
            counted_library(|| {
                while let Poll::Ready(Some(request)) = requests.recv_timeout(Duration::ZERO) {
                    request.reply(&body)?;
                }
                anyhow::Ok(())
            })?;
            ends.iter_mut().rev().for_each(counted_pass);
        }
        let is_right = |call: Operation<Reply>| call.wait().is_ok_and(|reply| *reply == body);
        ensure!(counted_library(|| in_flight.drain(..).all(is_right)), "a reply is wrong");
    }
    Ok(())
}

/// No two pages are neighbours at both ends.
fn transfers(ends: &mut [End; 2], is_write: bool, transfers: u32) -> anyhow::Result<()> {
    let pages = PAGES as usize;
    let mut ours = ends[0].alloc(pages * PAGE)?;
    let theirs = ends[1].alloc(pages * PAGE)?;
    // The block that the tables of ranges will lie in.
    let _shared = ends[0].alloc(PAGE)?;
    let export = ends[1].member.export(theirs.clone(), Access::READ_WRITE)?;
    let offset = |page: usize, step: usize| (page * step % pages * PAGE) as u64;
    let ranges = Vec::from_iter((0..pages).map(|page| (offset(page, 1237), offset(page, 2851), PAGE as u64)));
    let me = ends[0].member.clone();
    let start = |memory| match is_write {
        true => me.write_many(export.handle(), memory, &ranges, None),
        false => me.read_many(export.handle(), memory, &ranges),
    };
    ours = prepare(ends, start(ours))?;

    let stamp = |page: usize| page.to_le_bytes();
    for (page, &(remote, local, _)) in ranges.iter().enumerate() {
        let (source, at) = if is_write { (&ours, local) } else { (&theirs, remote) };
        source.write_at(at.try_into()?, &stamp(page));
    }
    for _ in 0..transfers {
        let transfer = counted_library(|| start(ours));
        while !counted_library(|| transfer.is_done()) {
            for _ in 0..PASSES_FOR_A_LOOK {
                ends.iter_mut().for_each(counted_pass);
            }
        }
        ours = counted_library(|| transfer.wait())?;
    }
    for (page, &(remote, local, _)) in ranges.iter().enumerate() {
        let has_it = |memory: &[u8], at: u64| anyhow::Ok(memory[at.try_into()?..].starts_with(&stamp(page)));
        ensure!(has_it(&ours, local)? && has_it(&theirs, remote)?, "page {page} is wrong");
    }
    Ok(())
}
