//! `laneway demo`, as a new user runs it.

use laneway_tests::{Outcome, binary, command, wait};

#[tokio::test]
async fn the_demo_rebuilds_broken_lanes_checks_every_value_and_cleans_up() {
    let temp = tempfile::tempdir().unwrap();
    let mut demo = command(binary("laneway"));
    let output = Outcome::within(5 * wait::PATIENCE, demo.arg("demo").env("TMPDIR", temp.path())).await.success();

    assert!(output.starts_with("Provider ") && output.contains(", device "), "{output}");
    let rows = output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let rows = rows.filter(|row| row.starts_with(&["demo", "trainer-0", "ps-0", "0"]));
    let generations: Vec<u32> = rows.map(|row| row[5].parse().unwrap()).collect();
    assert!(matches!(generations[..], [before, after] if after > before), "{output}");
    assert_eq!(output.matches(": checked ").count(), 2, "{output}");
    assert_eq!(std::fs::read_dir(temp.path()).unwrap().count(), 0);
}
