//! Tells the benchmarks where the bundled library is, so that async-profiler-agent can load the same file.

fn main() {
    let bundled = std::env::var("DEP_ASYNCPROFILER_BUNDLED").expect("asprof-sys has the feature `bundled`");
    println!("cargo::rustc-env=BUNDLED_LIBRARY={bundled}");
}
