//! Puts a dependency's shared library inside the crate that is being built, which stable Cargo has no way to ask for.

use proc_macro2::TokenStream;
use quote::quote;
use std::path::Path;

/// The compiler's arguments. Cargo moves them to a file when there are many.
fn arguments() -> Vec<String> {
    let expand = |argument: String| match argument.strip_prefix('@').map(std::fs::read_to_string) {
        Some(Ok(text)) => text.lines().map(String::from).collect(),
        _ => vec![argument],
    };
    std::env::args_os().flat_map(|argument| expand(argument.to_string_lossy().into())).collect()
}

/// Cargo names the dependency's rlib to the compiler, and has built the shared library beside that. A build that only
/// checks has neither, and gets no bytes.
pub(crate) fn shared_library(name: &str) -> TokenStream {
    let beside = |argument: &String| {
        let rlib = Path::new(argument.strip_prefix(name)?.strip_prefix('=')?);
        if rlib.extension().is_none_or(|extension| extension == "rmeta") {
            return None;
        }
        Some(std::path::absolute(rlib).ok()?.with_extension("so").to_str()?.to_string())
    };
    let path = arguments().iter().filter_map(beside).find(|path| Path::new(path).is_file());
    path.map_or(quote!(&[]), |path| quote!(::core::include_bytes!(#path)))
}
