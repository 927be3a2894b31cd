//! The attributes of `pollcatch`. Use them through that crate.

#![forbid(unsafe_code)]

mod embed;

use proc_macro2::{Span, TokenStream};
use quote::{TokenStreamExt, quote};
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::{Error, Expr, ItemFn, LitBool, LitInt, LitStr, Result};

/// Stands in for `#[tokio::main]`, and catches the long polls of the root future and of every task.
///
/// It takes Tokio's arguments (`flavor`, `worker_threads`, `start_paused`, `unhandled_panic`, `name`, `crate`), and
/// `threshold = "5ms"` and `file = "app.jfr"`, which the environment overrides:
///
/// | variable | | default |
/// |---|---|---|
/// | `POLLCATCH` | `off` starts nothing | `on` |
/// | `POLLCATCH_THRESHOLD` | the length from which a poll is recorded | `10ms` |
/// | `POLLCATCH_FILE` | the live file | `pollcatch.jfr` |
///
/// If the profiler cannot start, the program warns and runs on. If a `Catcher` is running already, as in a second
/// such function, this joins it.
#[proc_macro_attribute]
pub fn main(arguments: proc_macro::TokenStream, item: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand_or_report(arguments.into(), item.into(), false).into()
}

/// Stands in for `#[tokio::test]`, and fails the test, with the stack, if it blocks its runtime.
///
/// It takes Tokio's arguments, and:
///
/// - `threshold = "50ms"`: the length from which a poll fails the test. The default is 10 ms.
/// - `timeout = "5s"`: fails a test that has not ended by then, with the line at which each of its tasks waits.
/// - `allow = ["load_fixture", "my_crate::setup"]`: functions or modules whose time does not count. Without debug
///   information, a function that is inlined has no frame to match.
///
/// Time for which the thread was descheduled does not count. Tests that run at once share one `Catcher`, so they
/// cannot start a recording of their own.
#[proc_macro_attribute]
pub fn test(arguments: proc_macro::TokenStream, item: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand_or_report(arguments.into(), item.into(), true).into()
}

/// The bytes of the shared library of the dependency with this name. It is for `pollcatch-decoder` alone.
#[doc(hidden)]
#[proc_macro]
pub fn shared_library(name: proc_macro::TokenStream) -> proc_macro::TokenStream {
    embed::shared_library(&name.to_string()).into()
}

fn expand_or_report(arguments: TokenStream, item: TokenStream, is_test: bool) -> TokenStream {
    expand(arguments, item.clone(), is_test).unwrap_or_else(|error| {
        // The item stays, so that an editor can still complete inside it.
        let error = error.into_compile_error();
        quote!(#error #item)
    })
}

#[derive(Default)]
struct Arguments {
    seen: Vec<String>,
    flavor: Option<LitStr>,
    worker_threads: Option<LitInt>,
    start_paused: Option<LitBool>,
    unhandled_panic: Option<LitStr>,
    name: Option<LitStr>,
    tokio: Option<syn::Path>,
    threshold: Option<LitStr>,
    timeout: Option<LitStr>,
    file: Option<LitStr>,
    allow: Vec<Expr>,
}

impl Arguments {
    fn add(&mut self, meta: &ParseNestedMeta<'_>, is_test: bool) -> Result<()> {
        let key = meta.path.get_ident().map(ToString::to_string).unwrap_or_default();
        if self.seen.contains(&key) {
            return Err(meta.error(format!("`{key}` is given twice")));
        }
        let unquoted = |error: Error| Error::new(error.span(), format!("write the {key} in quotes, such as \"10ms\""));
        match key.as_str() {
            "flavor" => self.flavor = Some(meta.value()?.parse()?),
            "worker_threads" => self.worker_threads = Some(meta.value()?.parse()?),
            "start_paused" => self.start_paused = Some(meta.value()?.parse()?),
            "unhandled_panic" => self.unhandled_panic = Some(meta.value()?.parse()?),
            "name" => self.name = Some(meta.value()?.parse()?),
            "crate" => self.tokio = Some(meta.value()?.parse::<LitStr>()?.parse()?),
            "threshold" => self.threshold = Some(meta.value()?.parse().map_err(unquoted)?),
            "timeout" if is_test => self.timeout = Some(meta.value()?.parse().map_err(unquoted)?),
            "file" if !is_test => self.file = Some(meta.value()?.parse()?),
            "allow" if is_test => match meta.value()?.parse()? {
                Expr::Array(names) => self.allow.extend(names.elems),
                name => self.allow.push(name),
            },
            _ => {
                let own = if is_test { "allow, timeout" } else { "file" };
                let known = "flavor, worker_threads, start_paused, unhandled_panic, name, crate, threshold";
                return Err(meta.error(format!("unknown argument; choose from {known}, {own}")));
            }
        }
        self.seen.push(key);
        Ok(())
    }

    /// The code that makes the builder, and the call that builds a runtime from it.
    fn runtime(&self, is_test: bool) -> Result<(TokenStream, TokenStream)> {
        let tokio = self.tokio.as_ref().map_or(quote!(::pollcatch::__private::tokio), |path| quote!(#path));
        let flavor =
            self.flavor.as_ref().map_or(if is_test { "current_thread" } else { "multi_thread" }.into(), LitStr::value);
        let (new, build) = match flavor.as_str() {
            "multi_thread" => (quote!(new_multi_thread), quote!(build())),
            "current_thread" => (quote!(new_current_thread), quote!(build())),
            "local" => (quote!(new_current_thread), quote!(build_local(::core::default::Default::default()))),
            _ => {
                return Err(Error::new_spanned(
                    &self.flavor,
                    "choose from \"multi_thread\", \"current_thread\" and \"local\"",
                ));
            }
        };
        let multi_thread = flavor == "multi_thread";
        let mut settings = TokenStream::new();
        if let Some(count) = &self.worker_threads {
            if !multi_thread || count.base10_parse::<usize>()? == 0 {
                return Err(Error::new_spanned(
                    count,
                    "`worker_threads` must be 1 or more, and needs `flavor = \"multi_thread\"`",
                ));
            }
            settings.extend(quote!(.worker_threads(#count)));
        }
        if multi_thread && (self.start_paused.is_some() || self.unhandled_panic.is_some()) {
            return Err(Error::new(
                Span::call_site(),
                "`start_paused` and `unhandled_panic` need `flavor = \"current_thread\"`",
            ));
        }
        settings.extend(self.start_paused.iter().map(|paused| quote!(.start_paused(#paused))));
        settings.extend(self.name.iter().map(|name| quote!(.name(#name))));
        if let Some(behaviour) = &self.unhandled_panic {
            let variant = match behaviour.value().as_str() {
                "ignore" => quote!(Ignore),
                "shutdown_runtime" => quote!(ShutdownRuntime),
                _ => return Err(Error::new_spanned(behaviour, "choose from \"ignore\" and \"shutdown_runtime\"")),
            };
            settings.extend(quote!(.unhandled_panic(#tokio::runtime::UnhandledPanic::#variant)));
        }
        let builder = quote!({
            let mut builder = #tokio::runtime::Builder::#new();
            builder #settings .enable_all();
            builder
        });
        Ok((builder, build))
    }
}

fn option(text: Option<&LitStr>) -> TokenStream {
    text.map_or(quote!(::core::option::Option::None), |text| quote!(::core::option::Option::Some(#text)))
}

fn expand(tokens: TokenStream, item: TokenStream, is_test: bool) -> Result<TokenStream> {
    let mut arguments = Arguments::default();
    syn::meta::parser(|meta| arguments.add(&meta, is_test)).parse2(tokens)?;
    let ItemFn { attrs, vis, mut sig, block, .. } = syn::parse2(item)?;
    if sig.asyncness.take().is_none() {
        return Err(Error::new_spanned(sig.fn_token, "the function must be `async`"));
    }
    let (builder, build) = arguments.runtime(is_test)?;
    let block_on = quote!(|mut builder, root| builder.#build.expect("cannot build the Tokio runtime").block_on(root));
    let (threshold, name, allow) = (option(arguments.threshold.as_ref()), sig.ident.to_string(), &arguments.allow);
    let (outer, inner): (Vec<_>, Vec<_>) =
        attrs.iter().partition(|attribute| matches!(attribute.style, syn::AttrStyle::Outer));
    // With the body's own braces, so that what is dropped at its end has that line.
    let mut body = TokenStream::new();
    block.brace_token.surround(&mut body, |inside| inside.append_all(&block.stmts));
    let (attribute, call) = if is_test {
        let timeout = option(arguments.timeout.as_ref());
        (
            quote!(#[::core::prelude::v1::test]),
            quote!(run_test(#builder, #name, #threshold, #timeout, &[#(#allow),*], root, #block_on)),
        )
    } else {
        let file = option(arguments.file.as_ref());
        (quote!(), quote!(run_main(#builder, #threshold, #file, root, #block_on)))
    };
    Ok(quote! {
        #(#outer)*
        #attribute
        #vis #sig {
            #(#inner)*
            // Pinned here, so that a large future is not copied from frame to frame.
            let root = ::core::pin::pin!(async #body);
            #[allow(clippy::expect_used, clippy::needless_return)]
            return ::pollcatch::__private::#call;
        }
    })
}

#[cfg(test)]
mod tests {
    use super::expand;
    use quote::quote;

    #[test]
    fn mistakes_are_named() {
        let cases = [
            (quote!(flavour = "x"), "unknown argument"),
            (quote!(flavor = "single"), "choose from"),
            (quote!(worker_threads = 0), "1 or more"),
            (quote!(flavor = "current_thread", worker_threads = 2), "multi_thread"),
            (quote!(start_paused = true), "current_thread"),
            (quote!(threshold = 10), "in quotes"),
            (quote!(name = "a", name = "b"), "twice"),
        ];
        for (arguments, message) in cases {
            let error = expand(
                arguments,
                quote!(
                    async fn main() {}
                ),
                false,
            )
            .unwrap_err();
            assert!(error.to_string().contains(message), "{error}");
        }
        assert!(
            expand(
                quote!(),
                quote!(
                    fn main() {}
                ),
                false
            )
            .unwrap_err()
            .to_string()
            .contains("async")
        );
    }
}
