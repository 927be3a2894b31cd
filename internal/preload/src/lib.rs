//! The shared library that `pollcatch-decoder run` loads into a program which was built without pollcatch.

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod entry_points;
