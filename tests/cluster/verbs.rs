//! The whole product over real queue pairs, in Soft-RoCE guests.

mod chaos;
mod job;
mod steps;

use laneway_tests::guests::{GUEST_FAILED, helper};
use laneway_tests::{Outcome, binary, command, repository, wait};

#[tokio::test]
#[ignore = "the other tests run this in their guests"]
async fn helper_for_guests() {
    helper::serve().await.unwrap();
}

#[tokio::test]
async fn the_demo_passes_over_verbs_in_a_guest() {
    let mut guest = command(repository("tests/lab/rxe-vm"));
    guest.arg("--").arg(binary("laneway")).arg("demo");
    // On a busy host, two emulated processors mostly wait for each other.
    guest.env("RXE_VM_CPUS", "1").env("RXE_VM_TIMEOUT", "600");
    let mut outcome = Outcome::within(6 * wait::PATIENCE, &mut guest).await;
    if outcome.code == Some(GUEST_FAILED) && outcome.stdout.is_empty() {
        outcome = Outcome::within(6 * wait::PATIENCE, &mut guest).await;
    }
    let output = outcome.success();
    assert!(output.starts_with("Provider Verbs, device rxe0 port 1."), "{output}");
    assert!(output.contains("Passed over Verbs"), "{output}");
}
