//! Builds the library that a capture preloads into its command.

use std::path::PathBuf;

const SOURCE: &str = "src/capture/ggml.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let library = PathBuf::from(std::env::var_os("OUT_DIR").unwrap()).join("ggml.so");
    let mut compiler = cc::Build::new().opt_level(1).debug(false).get_compiler().to_command();
    compiler.args(["-shared", "-fPIC", "-s", "-pthread", SOURCE, "-ldl", "-o"]).arg(library);
    assert!(compiler.status().is_ok_and(|status| status.success()), "cannot compile {SOURCE}");
}
