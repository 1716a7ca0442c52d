//! The C API, a thin binding of the `laneway` crate. `include/laneway.h` is generated from the comments of what is public.
//!
//! Every function runs under [`status::guard`], so no panic leaves it. A handle is a number that is looked up, so no
//! wrong one is ever dereferenced. A pointer is checked for null, and must otherwise be what the header says.
#![allow(unsafe_code, clippy::missing_safety_doc, reason = "the header states what callers must keep to")]

mod args;
mod completion;
mod handles;
mod member;
mod queue;
mod sources;
mod status;

// The header has their functions in this order.
mod join;

mod operations;

mod peers;

mod calls;

mod memory;

mod exports;

mod transfers;

#[cfg(test)]
mod tests {
    use std::path::Path;

    #[test]
    fn the_header_is_what_the_source_generates() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
        let mut generated = Vec::new();
        cbindgen::Builder::new()
            .with_config(config)
            .with_src(root.join("src/lib.rs"))
            .generate()
            .unwrap()
            .write(&mut generated);
        let header = root.join("include/laneway.h");
        if std::env::var_os("UPDATE_HEADER").is_some() {
            std::fs::write(&header, &generated).unwrap();
        }
        assert!(std::fs::read(header).unwrap() == generated, "run this test with UPDATE_HEADER=1");
    }
}
