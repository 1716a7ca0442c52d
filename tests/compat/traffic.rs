//! Follows the members of programs/ by their logs. They stop at the first thing that is wrong, and say what it was.

use std::fs;
use std::path::PathBuf;

use anyhow::ensure;
use laneway_tests::wait;

/// The Transport that the members join.
pub const TRANSPORT: &str = "compat";

pub struct Traffic {
    /// By rank.
    pub logs: Vec<PathBuf>,
}

impl Traffic {
    fn outputs(&self) -> Vec<String> {
        let read = |log: &PathBuf| {
            let output = fs::read_to_string(log).unwrap();
            let failure = output.find("failed: ").or(output.find("Traceback"));
            assert!(failure.is_none(), "{}: {}", log.display(), &output[failure.unwrap_or(0)..]);
            output
        };
        self.logs.iter().map(read).collect()
    }

    /// The rounds that each member has made towards each other member.
    fn rounds(&self) -> Vec<usize> {
        let mut rounds = Vec::new();
        for (rank, output) in self.outputs().iter().enumerate() {
            for peer in (0..self.logs.len()).filter(|peer| *peer != rank) {
                rounds.push(output.matches(&format!("checked a round with rank {peer}\n")).count());
            }
        }
        rounds
    }

    /// Waits until each member has made, towards each other member, a whole round that it began after this call.
    pub async fn flows(&self) {
        let before = self.rounds();
        wait::until("traffic between all members", async || {
            let now = self.rounds();
            ensure!(
                now.iter().zip(&before).all(|(now, before)| *now >= before + 2),
                "rounds {before:?} became {now:?}"
            );
            Ok(())
        })
        .await;
    }

    /// Waits until the members have seen their stop file, and have agreed on how many rounds there were.
    pub async fn finishes(&self) {
        wait::until("the members to finish", async || {
            ensure!(self.outputs().iter().all(|output| output.ends_with("finished\n")), "one goes on");
            Ok(())
        })
        .await;
        println!("{} rounds, with every byte checked", self.rounds().iter().sum::<usize>());
    }
}
