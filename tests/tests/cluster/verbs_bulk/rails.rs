//! A file that is read in one operation, while cables are pulled.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::ensure;
use laneway_crds::LaneState;
use laneway_tests::guests::RAILS;
use laneway_tests::wait;
use tempfile::NamedTempFile;

use super::member::{BLANK, Order, Work, checksum};
use super::pair::Pair;

const GENERATED: usize = (24 << 20) + 5;
/// The rails are slowed, so that even a small file takes this long and the faults fall within it.
const LEAST_SECONDS: u64 = 6;
const FLAPS: usize = 3;

struct Pull<'a> {
    pair: &'a Pair<'a>,
    size: u64,
    checksum: String,
    start: Instant,
}

impl<'a> Pull<'a> {
    async fn start(pair: &'a Pair<'a>, file: &Path) -> Self {
        let Pair { owner, user, .. } = pair;
        let bytes = std::fs::read(file).unwrap();
        let (size, checksum) = (bytes.len() as u64, checksum(&bytes).unwrap());
        tokio::join!(owner.order(Order::Load(file.into())), user.order(Order::Alloc(bytes.len(), BLANK)), pair.ready());
        owner.throttle(size / LEAST_SECONDS / RAILS as u64).await;
        user.begin(Work::Read(owner.ask(Order::Export).await)).await;
        Self { pair, size, checksum, start: Instant::now() }
    }

    async fn sent(&self) -> [u64; RAILS] {
        tokio::join!(self.pair.owner.guest.sent(0), self.pair.owner.guest.sent(1)).into()
    }

    /// Waits until what each rail sends from now on is `enough`.
    async fn progress(&self, what: &str, enough: impl Fn([u64; RAILS]) -> bool) {
        let before = self.sent().await;
        wait::until(what, async || {
            let now = self.sent().await;
            let sent = std::array::from_fn(|rail| now[rail] - before[rail]);
            ensure!(enough(sent), "the rails have sent {sent:?} bytes");
            Ok(())
        })
        .await;
    }

    async fn assert_unfinished(&self) {
        assert!(!self.pair.user.ask::<bool>(Order::IsDone).await, "the transfer ended before the fault");
    }

    async fn finish(self) {
        let Pair { owner, user, .. } = self.pair;
        assert_eq!(user.outcome().await, "Done");
        let took = self.start.elapsed();
        assert_eq!(user.ask::<String>(Order::Checksum).await, self.checksum);
        println!("     {} bytes in {took:.1?}, with SHA-256 {}", self.size, self.checksum);
        owner.clear().await;
        owner.complete(Work::Revoke).await;
    }
}

fn generate() -> NamedTempFile {
    let (file, mut bytes) = (NamedTempFile::new().unwrap(), vec![0; GENERATED]);
    fastrand::Rng::new().fill(&mut bytes);
    std::fs::write(&file, bytes).unwrap();
    file
}

pub async fn both_rails_carry_a_transfer_and_it_survives_losing_one(pair: &Pair<'_>) {
    let file = generate();
    let pull = Pull::start(pair, file.path()).await;
    let before = pull.sent().await;
    pull.progress("both rails to carry data", |sent| sent.iter().all(|bytes| *bytes > pull.size / 12)).await;
    pair.user.guest.cut(1).await;
    pull.assert_unfinished().await;
    let at_cut = pull.sent().await;
    println!("     rail 1 was cut after {} and {} bytes", at_cut[0] - before[0], at_cut[1] - before[1]);
    pull.finish().await;
    pair.user.guest.mend(1).await;
}

pub async fn weights_arrive_whole_while_the_link_flaps(pair: &Pair<'_>) {
    let generated = generate();
    let file = std::env::var_os("LANEWAY_TEST_WEIGHTS").map_or_else(|| generated.path().into(), PathBuf::from);
    let pull = Pull::start(pair, &std::path::absolute(file).unwrap()).await;
    for member in pair.members().into_iter().cycle().take(FLAPS) {
        pull.progress("the transfer to go on", |sent| sent.iter().sum::<u64>() > pull.size / 8).await;
        member.guest.sh("ip link set fab0 down; ip link set fab1 down").await;
        pull.assert_unfinished().await;
        wait::until("the lanes to show as broken", async || {
            let states = pair.lane_states().await?;
            ensure!(!states.contains(&LaneState::Ready), "they are {states:?}");
            Ok(())
        })
        .await;
        member.guest.sh("ip link set fab0 up; ip link set fab1 up").await;
    }
    pull.finish().await;
}
