//! Needs `prometheus`, `promtool`, `minio`, PostgreSQL's `initdb` and `postgres`, and `pollcatch-decoder` on the PATH. `.ci/run services` sees to that.

mod actix;
mod metrics;
mod requests;
mod support;
mod upload;
