//! The hash of the tables that the hot path reads.

/// Spreads a word's bits into its high ones, by Fibonacci hashing. It is one multiplication.
#[inline(always)]
pub(crate) fn spread(word: u64) -> u64 {
    word.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
