//! The environment variables that users set.

use crate::warn::warn;
use pollcatch_analysis::text::printable;
use std::ffi::OsString;
use std::sync::OnceLock;

static KEPT: OnceLock<Vec<(OsString, OsString)>> = OnceLock::new();

/// Copies our variables for all later reads. A preloaded library cannot take the host's lock on the environment, so it
/// calls this before `main`, while no other thread can be changing that.
#[cfg(supported)]
pub(crate) fn keep() {
    KEPT.get_or_init(|| {
        asprof_sys::keep_environment();
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"POLLCATCH")).collect()
    });
}

/// An empty variable counts as not set.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    let value = match KEPT.get() {
        Some(kept) => kept.iter().find(|(known, _)| known == name).map(|(_, value)| value.clone()),
        None => std::env::var_os(name),
    };
    value.filter(|value| !value.to_string_lossy().trim().is_empty())
}

/// A variable that is `on` or `off`.
pub(crate) fn switch(name: &str, default: bool) -> bool {
    let Some(value) = variable(name) else { return default };
    match value.to_string_lossy().trim().to_lowercase().as_str() {
        "off" | "0" | "false" | "no" => false,
        "on" | "1" | "true" | "yes" => true,
        other => {
            let stays = if default { "on" } else { "off" };
            warn(format_args!("{name}={} is neither `on` nor `off`, so it stays {stays}", printable(other)));
            default
        }
    }
}
