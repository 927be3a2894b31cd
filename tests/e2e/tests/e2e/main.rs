//! Needs `prometheus`, `promtool`, `minio` and `pollcatch-decoder` on the PATH. `.ci/run services` sees to that.

mod actix;
mod metrics;
mod support;
mod upload;
