fn main() {
    cc::Build::new().cpp(true).std("c++20").flag("-fvisibility=hidden").file("cpp/engine.cpp").compile("engine");
    // NIXL unloads a plugin that no agent uses, and the member's threads run on.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=cpp");
}
