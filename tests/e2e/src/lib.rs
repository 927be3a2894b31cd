//! Each Rust snippet of the manual, as a doc test.

macro_rules! pages {
    ($($name:ident = $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../../", $path))]
        pub mod $name {}
    )*};
}

pages! {
    readme = "README.md",
    architecture = "ARCHITECTURE.md",
    command_line = "docs/command-line.md",
    custom_events = "docs/custom-events.md",
    diagnosing = "docs/diagnosing.md",
    dump = "docs/dump.md",
    formats = "docs/formats.md",
    from_the_agent = "docs/from-the-agent.md",
    futures = "docs/futures.md",
    library = "docs/library.md",
    limits = "docs/limits.md",
    on_call = "docs/on-call.md",
    performance = "docs/performance.md",
    production = "docs/production.md",
    requests = "docs/requests.md",
    run = "docs/run.md",
    runtimes = "docs/runtimes.md",
}
