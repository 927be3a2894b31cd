//! Measurements of the user's own.

/// A measurement taken around each poll of a future. A tuple of up to four probes is a probe.
///
/// ```
/// use pollcatch::{FutureExt, measure::Probe};
/// use std::{collections::HashSet, thread::{self, ThreadId}};
///
/// /// Counts the threads that poll a future.
/// #[derive(Default)]
/// struct Threads(HashSet<ThreadId>);
///
/// impl Probe for Threads {
///     type Output = usize;
///     fn prepare(&mut self) {}
///     fn update(&mut self) {
///         self.0.insert(thread::current().id());
///     }
///     fn finish(self) -> usize {
///         self.0.len()
///     }
/// }
///
/// # async fn example() {
/// let ((), stats) = async {}.measure().probe(Threads::default()).await;
/// assert_eq!(*stats.probes(), 1);
/// # }
/// ```
pub trait Probe: Sized {
    /// What it measured.
    type Output;

    /// Called before each poll, on the polling thread.
    fn prepare(&mut self);

    /// Called after each poll on the same thread, even if the poll panics.
    fn update(&mut self);

    /// Called once, when the future completes.
    fn finish(self) -> Self::Output;

    /// Called instead of [`finish`](Self::finish) if the future is dropped first, or panics.
    fn cancelled(self) -> Self::Output {
        self.finish()
    }

    /// Names the numbers that a [profiled](crate::FutureExt::profile) future should put in the recording.
    fn record(output: &Self::Output, add: &mut dyn FnMut(&'static str, u64)) {
        let _ = (output, add);
    }
}

impl Probe for () {
    type Output = ();

    fn prepare(&mut self) {}

    fn update(&mut self) {}

    fn finish(self) {}
}

/// Probes are updated in reverse, so that the last sees the least of the others' work.
macro_rules! tuple {
    ($($probe:ident $index:tt),*; $($reversed:tt),*) => {
        impl<$($probe: Probe),*> Probe for ($($probe,)*) {
            type Output = ($($probe::Output,)*);

            fn prepare(&mut self) {
                $(self.$index.prepare();)*
            }

            fn update(&mut self) {
                $(self.$reversed.update();)*
            }

            fn finish(self) -> Self::Output {
                ($(self.$index.finish(),)*)
            }

            fn cancelled(self) -> Self::Output {
                ($(self.$index.cancelled(),)*)
            }

            fn record(output: &Self::Output, add: &mut dyn FnMut(&'static str, u64)) {
                $($probe::record(&output.$index, add);)*
            }
        }
    };
}

tuple!(A 0, B 1; 1, 0);
tuple!(A 0, B 1, C 2; 2, 1, 0);
tuple!(A 0, B 1, C 2, D 3; 3, 2, 1, 0);
