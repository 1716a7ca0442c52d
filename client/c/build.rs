fn main() {
    // The number rises only with a change that breaks programs. scripts/install-c reads it from the library.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,liblaneway.so.1");
    // A member's threads run its code, so it must stay after a dlclose.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
