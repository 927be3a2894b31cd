//! Text that users type, and text that they are shown.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

/// Reads `5ms`, `5 ms`, `5MS`, `1.5ms`, `500µs` or `1m 30s`. The error says what to write.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let typed = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    // The micro sign and the Greek letter look alike, and either has a capital that reads as `M`.
    let plain = typed.to_lowercase().replace(['µ', 'μ'], "u").replace(char::is_whitespace, " ");
    let plain = if plain.starts_with('.') { format!("0{plain}") } else { plain };
    let typed = printable(typed);
    // `1 500ms` would be read as 1500 ms, but may be a slip for `1s 500ms`.
    let split_number = plain.split(' ').collect::<Vec<_>>().windows(2).any(|pair| {
        pair[0].ends_with(|c: char| c.is_ascii_digit()) && pair[1].starts_with(|c: char| c.is_ascii_digit())
    });
    match humantime::parse_duration(&plain) {
        Ok(duration) if !split_number => Ok(duration),
        _ if plain.contains(|c: char| c.is_ascii_digit()) && plain.chars().all(|c| c.is_ascii_digit() || c == '.') => {
            Err(format!("`{typed}` needs a unit: write `{typed}ms` for milliseconds, or use ns, us, s, m or h"))
        }
        _ => Err(format!("`{typed}` is not a duration: write a number and a unit, such as 10ms, 1.5s or 500us")),
    }
}

/// Whether a terminal would act on the character: it is a control, or reorders a line.
pub fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes what a terminal would act on.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return text.into();
    }
    text.chars()
        .map(|c| if is_active(c) { c.escape_default().to_string() } else { c.into() })
        .collect::<String>()
        .into()
}

/// A location in a dependency or the standard library, from its crate's folder on.
pub fn short_path(location: &str) -> &str {
    let below = |marker: &str| location.split_once(marker)?.1.split_once('/').map(|(_, rest)| rest);
    below("/registry/src/").or(below("/rustc/")).unwrap_or(location)
}

/// An id that is the same in every release. It is FNV-1a, since ids are kept, and a library's hash may change.
pub fn stable_id(bytes: impl IntoIterator<Item = u8>) -> String {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:012x}", bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, step) >> 16)
}

/// "1 poll", "2 polls".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `part` of `whole`, as a whole number of percent.
pub fn percent(part: u64, whole: u64) -> f64 {
    (part as f64 * 100.0 / whole.max(1) as f64).round()
}

/// Nanoseconds, shown to about three figures: `10.2 ms`.
#[derive(Clone, Copy, Debug)]
pub struct Nanos(pub u64);

impl fmt::Display for Nanos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1e9, "s"), (1e6, "ms"), (1e3, "us")];
        let (scale, unit) = units.into_iter().find(|(scale, _)| self.0 as f64 >= scale * 0.9995).unwrap_or((1.0, "ns"));
        let value = self.0 as f64 / scale;
        let decimals = if scale == 1.0 { 0 } else { usize::from(value < 9.995) + usize::from(value < 99.95) };
        f.pad(&format!("{value:.decimals$} {unit}"))
    }
}

/// `06:00:00`, in UTC.
pub fn time_of_day(unix_ns: i64) -> String {
    let time = std::time::UNIX_EPOCH + Duration::from_nanos(unix_ns.try_into().unwrap_or(0));
    let text = humantime::format_rfc3339_seconds(time).to_string();
    text.split(['T', 'Z']).nth(1).unwrap_or_default().into()
}

/// What to say of this much time in which the I/O driver went unpolled.
pub fn explain_driver(nanos: u64) -> Option<String> {
    let frozen = "no thread polled the I/O driver, so every socket and timer stood still while the other workers slept";
    (nanos > 0).then(|| format!("for {} {frozen}", Nanos(nanos)))
}

pub const DEFAULT_THRESHOLD: Duration = Duration::from_millis(10);

pub fn check_threshold(threshold: Duration) -> Result<Duration, String> {
    let is_in_range = (Duration::from_micros(100)..=Duration::from_secs(86_400)).contains(&threshold);
    is_in_range.then_some(threshold).ok_or(format!("the threshold must be from 100 µs to 24 h, not {threshold:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_parse_as_people_type_them() {
        for text in
            ["5ms", "5 ms", "5MS", " 5Ms\r\n", "5\u{a0}ms", "5000us", "5000µs", "5000μs", "5000 ΜS", "0.005s", ".005s"]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(5)), "{text}");
        }
        assert_eq!(parse_duration("1.5ms"), Ok(Duration::from_micros(1500)));
        assert_eq!(parse_duration("1m 30s"), Ok(Duration::from_secs(90)));
        assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
        assert!(parse_duration("5").unwrap_err().contains("needs a unit"));
        for text in ["", "ms", "-5ms", "1,5ms", "1 500ms", "5 parsecs", "99999999999999999999999s"] {
            assert!(parse_duration(text).unwrap_err().contains("not a duration"), "{text}");
        }
    }

    #[test]
    fn terminals_get_text() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    }

    #[test]
    fn lengths_have_three_figures() {
        let shown = [0, 999, 1_234, 10_160_088, 999_900_000, 123_400_000_000].map(|nanos| Nanos(nanos).to_string());
        assert_eq!(shown, ["0 ns", "999 ns", "1.23 us", "10.2 ms", "1.00 s", "123 s"]);
    }
}
