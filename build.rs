//! Builds what the tests need from C: a probe of the header, libraries that misbehave, and one to load late.

use std::path::{Path, PathBuf};
use std::{env, fs};

const STAND_INS: [&str; 4] = ["NO_EXECUTE", "VERSION_3", "FAILING", "EMIT_FAILS"];

fn main() {
    println!("cargo::rerun-if-changed=tests/c");
    println!("cargo::rerun-if-env-changed=ASPROF_HEADER");
    let header = env::var_os("ASPROF_HEADER").filter(|path| !path.is_empty());
    let header = header.map_or("vendor/async-profiler/asprof.h".into(), PathBuf::from);
    println!("cargo::rerun-if-changed={}", header.display());
    if env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
        return;
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    fs::copy(&header, out.join("asprof.h"))
        .unwrap_or_else(|error| panic!("{}: {error}. Check ASPROF_HEADER.", header.display()));

    cc::Build::new()
        .file("tests/c/abi_probe.c")
        .include(&out)
        .std("c11")
        .warnings_into_errors(true)
        .compile("abi_probe");
    for fault in STAND_INS {
        build_library(&out, "tests/c/stand_in.c", fault);
    }
    build_library(&out, "tests/c/late.c", "LATE");
    build_library(&out, "tests/c/other_tokio.c", "OTHER_TOKIO");
    println!("cargo::rustc-link-arg-tests=-Wl,--enable-new-dtags,-rpath,{}", out.display());
    println!("cargo::rustc-env=STAND_INS={}", out.display());
    let bundled = env::var("DEP_ASYNCPROFILER_BUNDLED").expect("asprof-sys has the feature `bundled`");
    println!("cargo::rustc-env=BUNDLED_LIBRARY={bundled}");
}

/// Builds `NAME.so`, with the macro `NAME` defined.
fn build_library(out: &Path, source: &str, name: &str) {
    let mut compiler = cc::Build::new().include(out).define(name, None).pic(true).get_compiler().to_command();
    compiler.args(["-shared", "-Wno-unused-parameter", source, "-ldl", "-o"]).arg(out.join(format!("{name}.so")));
    assert!(compiler.status().is_ok_and(|status| status.success()), "cannot build {source} as {name}");
}
