//! The files against which `make test` checks today's build are true of the release that they are named for.

use std::fs;
use std::path::Path;

use laneway_tests::surface::Surface;
use laneway_tests::{Outcome, command, repository};

use crate::version::Released;

/// Writes the file if it is missing, as it is for a new release.
fn assert_golden(path: &Path, text: &str) {
    if !path.exists() {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        println!("wrote {}", path.display());
    }
    assert!(
        fs::read_to_string(path).unwrap() == text,
        "{} is not the release's list, which is:\n{text}",
        path.display()
    );
}

#[tokio::test]
async fn the_golden_lists_are_those_of_the_release() {
    for Released { release, version, .. } in Released::all().await {
        for surface in Surface::ALL {
            let lines = surface.of(&version.build).await;
            assert_golden(&release.golden(&surface.file()), &String::from_iter(lines.into_iter().map(|it| it + "\n")));
        }
        let python = Outcome::of(version.python().arg(repository("tests/compat/python_api.py"))).await.success();
        assert_golden(&release.golden("python.txt"), &python);
    }
}

#[tokio::test]
async fn the_golden_examples_are_those_of_the_release() {
    for Released { release, version, .. } in Released::all().await {
        let copies = fs::read_dir(release.golden("examples"));
        for entry in copies.expect("copies of the release's examples in tests/golden") {
            let copy = entry.unwrap().path();
            let original = match copy.file_name().unwrap().to_str().unwrap() {
                "__pycache__" => continue,
                "weights.rs" => "examples/weights/src/main.rs".into(),
                "weights.yaml" => "examples/weights/transport.yaml".into(),
                name => format!("examples/python/{name}"),
            };
            Outcome::of(command("diff").arg(version.build.source.join(original)).arg(copy)).await.success();
        }
    }
}
