//! The side of `laneway bench` that runs with `--serve`. It serves one run at a time, and outlives a run that fails.

use anyhow::{Context, bail, ensure};
use laneway::{Access, Export, MAX_BODY, Member, Peer, Request};

use super::protocol::{COMMAND, Command, ECHO, LAST, Pattern};
use crate::output;

pub fn serve(me: &Member) -> anyhow::Result<()> {
    output::note(format_args!("serving as {}-{}", me.role(), me.rank()));
    let mut export = None;
    for request in me.requests() {
        // If a reply fails, so does the call, and the caller reports it.
        if request.op() == ECHO {
            let len = request.body().len();
            let _ = request.reply_with(len, |body, reply| reply.copy_from_slice(body));
            continue;
        }
        match execute(me, &request, &mut export) {
            Ok(reply) => {
                let _ = request.reply(&reply);
            }
            Err(error) => request.fail(1, format!("{error:#}")),
        }
    }
    me.closed().map_or(Ok(()), |why| Err(why.into()))
}

fn execute(me: &Member, request: &Request, export: &mut Option<Export>) -> anyhow::Result<Vec<u8>> {
    let command = serde_json::from_slice(request.body()).ok().filter(|_| request.op() == COMMAND);
    let command = command.context("this member serves `laneway bench`: run the same version of it on both sides")?;
    match command {
        Command::Export(Pattern { len, .. }) | Command::Receive(Pattern { len, .. }) if len > 2 * MAX_BODY => {
            bail!("{len} bytes are more than any measurement needs")
        }
        Command::Export(pattern) => {
            *export = None;
            let buffer = me.alloc(pattern.len)?;
            pattern.fill(&buffer);
            Ok(export.insert(me.export(buffer, Access::READ_WRITE.to(request.peer()))?).handle().into())
        }
        Command::Check(pattern) => {
            let export = export.take().context("another run took the export: run one at a time")?;
            pattern.check(&export.revoke().wait()?).map(|()| Vec::new())
        }
        Command::Receive(pattern) => Ok(receive(me, request.peer(), pattern)?.to_le_bytes().into()),
    }
}

/// Takes every message even after a wrong one, since the sender would otherwise wait for room and not hear of it.
fn receive(me: &Member, peer: &Peer, pattern: Pattern) -> anyhow::Result<u64> {
    let expected = pattern.to_vec();
    let mut count = 0;
    let mut wrong = 0_u64;
    loop {
        let message = me.recv_matching(0, 0, Some(peer)).wait()?;
        if message.tag() == LAST {
            ensure!(wrong == 0, "the data is wrong: {wrong} of {count} messages were changed or out of order");
            return Ok(count);
        }
        wrong += u64::from(message.tag() != count || message.body() != expected);
        count += 1;
    }
}
