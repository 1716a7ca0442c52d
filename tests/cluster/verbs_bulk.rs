//! Reads, writes and large bodies over real queue pairs, between two Soft-RoCE guests. Booting is slow, so the cases
//! are steps of one test.
//!
//! LANEWAY_TEST_WEIGHTS names a file to send in place of the generated one. Each guest holds it in memory, and
//! RXE_VM_MEM gives them more. LANEWAY_TEST_STEP runs only the steps whose names hold that word.

mod cancel;
pub mod churn;
mod disorder;
mod huge_pages;
mod late;
mod member;
mod pair;
mod rails;

use std::time::Instant;

use laneway_tests::guests::Cluster;

use self::pair::{OWNER, Pair, USER};

macro_rules! steps {
    ($pair:expr, $($module:ident::$step:ident),+ $(,)?) => {$(
        let name = format!("{}::{} with windows {}", stringify!($module), stringify!($step), $pair.windows);
        if name.contains(&std::env::var("LANEWAY_TEST_STEP").unwrap_or_default()) {
            let start = Instant::now();
            println!("step {name}");
            $module::$step($pair).await;
            println!("     passed in {:.0?}", start.elapsed());
        }
    )+};
}

#[test]
#[ignore = "the other test runs this in its guests"]
fn member_for_guests() {
    member::obey().unwrap();
}

#[test]
#[ignore = "the chaos run has this in its guests"]
fn churn_for_guests() {
    churn::run().unwrap();
}

#[tokio::test]
async fn bulk_data_arrives_whole_and_never_touches_memory_that_was_given_back() {
    let cluster = Cluster::start().await;
    tokio::join!(cluster.add_pod(OWNER, "owner", 0), cluster.add_pod(USER, "user", 0));
    for windows in ["Disabled", "Required"] {
        let pair = Pair::start(&cluster, windows).await;
        steps!(
            &pair,
            late::a_read_that_timed_out_leaves_its_refilled_buffer_alone,
            late::a_write_that_timed_out_sends_none_of_its_refilled_buffer,
            late::a_late_write_never_reaches_a_revoked_export,
            late::a_late_read_sees_nothing_of_a_revoked_export,
            late::a_large_call_that_timed_out_sends_none_of_its_reused_memory,
            late::a_large_reply_that_was_cancelled_leaves_its_refilled_buffer_alone,
            cancel::cancellations_at_random_moments_leak_nothing,
        );
        if pair.has_windows() {
            steps!(
                &pair,
                huge_pages::a_block_gets_them_where_the_node_allows_and_a_peer_reads_it,
                disorder::a_read_that_succeeds_has_all_its_bytes,
                rails::a_slow_rail_carries_less_than_a_quick_one,
                rails::both_rails_carry_a_transfer_and_it_survives_losing_one,
                rails::weights_arrive_whole_while_the_link_flaps,
            );
        }
        pair.finish().await;
    }
}
