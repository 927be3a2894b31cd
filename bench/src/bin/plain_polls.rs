//! The contender of `polls` that has no `Catcher` in it, for `pollcatch-decoder run` to record.

fn main() -> anyhow::Result<()> {
    benchmarks::answer_rounds(&tokio::runtime::Builder::new_current_thread().build()?)
}
