//! A chunk's header.

pub(crate) const HEADER_LEN: usize = 68;
/// A chunk shorter than this has measured its clock's rate poorly.
const SHORT_CHUNK_NS: i64 = 100_000_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) len: usize,
    pub(crate) pool_offset: usize,
    pub(crate) metadata_offset: usize,
    pub(crate) start_ns: i64,
    pub(crate) duration_ns: i64,
    pub(crate) start_ticks: i64,
    pub(crate) ticks_per_second: i64,
    /// How long the chunk was that measured `ticks_per_second`.
    measured_over_ns: i64,
    pub(crate) finished: bool,
    pub(crate) continues: bool,
}

impl Header {
    pub(crate) fn parse(bytes: &[u8; HEADER_LEN], previous: Option<&Header>) -> Header {
        let field = |offset: usize| i64::from_be_bytes(std::array::from_fn(|index| bytes[offset + index]));
        let size = |offset: usize| usize::try_from(field(offset)).unwrap_or(usize::MAX);
        let (start_ns, duration_ns) = (field(32), field(40).max(0));
        let mut header = Header {
            len: size(8),
            pool_offset: size(16),
            metadata_offset: size(24),
            start_ns,
            duration_ns,
            start_ticks: field(48),
            ticks_per_second: field(56),
            measured_over_ns: duration_ns,
            finished: field(16) != 0,
            continues: false,
        };
        if let Some(previous) =
            previous.filter(|previous| previous.start_ns.checked_add(previous.duration_ns) == Some(start_ns))
        {
            header.continues = true;
            if header.ticks_per_second <= 0 || duration_ns < SHORT_CHUNK_NS.min(previous.measured_over_ns) {
                (header.ticks_per_second, header.measured_over_ns) =
                    (previous.ticks_per_second, previous.measured_over_ns);
            }
        }
        header
    }
}
