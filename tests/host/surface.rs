//! Nothing that a release offered has gone. tests/compat/programs checks the same of the Rust library, by compiling.

use laneway_tests::builds::{Build, Release};
use laneway_tests::surface::Surface;

async fn assert_nothing_has_gone(surface: Surface) {
    let today = surface.of(&Build::today()).await;
    for release in Release::all() {
        let released = std::fs::read_to_string(release.golden(&surface.file())).unwrap();
        assert!(!released.is_empty());
        let gone: Vec<_> = released.lines().filter(|line| !today.contains(*line)).collect();
        assert!(gone.is_empty(), "this was true of {}, and is no longer: {gone:#?}", release.version);
    }
}

#[tokio::test]
async fn no_subcommand_flag_or_environment_variable_has_gone() {
    assert_nothing_has_gone(Surface::Commands).await;
}

#[tokio::test]
async fn no_route_metric_or_label_has_gone() {
    assert_nothing_has_gone(Surface::Endpoints).await;
}

#[tokio::test]
async fn no_field_or_enum_value_of_a_crd_has_gone() {
    assert_nothing_has_gone(Surface::Crds).await;
}

#[tokio::test]
async fn no_chart_value_has_gone() {
    assert_nothing_has_gone(Surface::Chart).await;
}
