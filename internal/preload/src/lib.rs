//! The shared library that `pollcatch-decoder run` loads into a program which was built without pollcatch.

// SAFETY: the loader calls each function in this section once, before `main`. This one takes no arguments and never unwinds.
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
#[unsafe(link_section = ".init_array")]
#[used]
static ON_LOAD: extern "C" fn() = on_load;

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
extern "C" fn on_load() {
    let _ = std::panic::catch_unwind(pollcatch::__preloaded);
}
