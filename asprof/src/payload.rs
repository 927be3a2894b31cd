//! What a custom event can carry.

use std::io::{self, Write};

/// A value that an [`Event`](crate::Event) carries. Put a version in the event's name, so that old recordings stay
/// readable.
///
/// Text is written as UTF-8, integers as little-endian bytes, and an array as its items in turn.
pub trait Payload {
    /// Writes the value.
    ///
    /// # Errors
    ///
    /// Writing more than an event holds fails.
    fn encode(&self, out: &mut impl Write) -> io::Result<()>;
}

/// Implements the trait for types whose bytes are this expression of the value.
macro_rules! as_bytes {
    ($value:ident => $bytes:expr; $($type:ty),*) => {$(
        impl Payload for $type {
            fn encode(&self, out: &mut impl Write) -> io::Result<()> {
                let $value = self;
                out.write_all($bytes)
            }
        }
    )*};
}

as_bytes!(value => value.as_ref(); [u8], Vec<u8>, str, String);
as_bytes!(value => &value.to_le_bytes(); u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
as_bytes!(_value => &[]; ());

impl<T: Payload, const N: usize> Payload for [T; N] {
    fn encode(&self, out: &mut impl Write) -> io::Result<()> {
        for item in self.iter() {
            item.encode(out)?;
        }
        Ok(())
    }
}

impl<T: Payload + ?Sized> Payload for &T {
    fn encode(&self, out: &mut impl Write) -> io::Result<()> {
        T::encode(self, out)
    }
}

impl<T: Payload + ?Sized> Payload for &mut T {
    fn encode(&self, out: &mut impl Write) -> io::Result<()> {
        T::encode(self, out)
    }
}
