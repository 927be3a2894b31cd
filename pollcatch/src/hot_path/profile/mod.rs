//! The totals of every wait and every request that has ended.
//!
//! Each thread adds to a [`ProfileTable`] of its own, which has a [`Row`] for each [`Subject`]. The counts only ever grow,
//! so a reader on another thread takes differences and nothing is handed over.

#[allow(unsafe_code)]
mod row;
mod subject;

pub(crate) use row::{BUCKETS, ProfileTable, Row, SHARED_PROFILE, middle_of_bucket};
pub(crate) use subject::Subject;
