//! The library's version.

use std::fmt;

/// A release of async-profiler. It displays as upstream writes it: `4.2.1`, `4.5`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    major: u32,
    minor: u32,
    patch: u32,
}

impl Version {
    /// A version to compare with [`Profiler::version`](crate::Profiler::version).
    pub const fn new(major: u32, minor: u32, patch: u32) -> Version {
        Version { major, minor, patch }
    }

    /// Reads `4.5` or `4.2.1`, ignoring a nightly build's suffix.
    pub(crate) fn parse(text: &str) -> Option<Version> {
        let numbers = text.trim().split(|c: char| c != '.' && !c.is_ascii_digit()).next()?;
        let mut parts = numbers.split('.').map(|part| part.parse().ok());
        Some(Version::new(parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0)))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.patch {
            0 => write!(f, "{}.{}", self.major, self.minor),
            patch => write!(f, "{}.{}.{patch}", self.major, self.minor),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Version;

    #[test]
    fn parses_orders_and_displays() {
        let parse = |text| Version::parse(text).unwrap();
        assert_eq!(parse("4.2.1").to_string(), "4.2.1");
        assert_eq!(parse("4.5-b583d82\n").to_string(), "4.5");
        assert!(parse("4.2") < parse("4.2.1") && parse("4.9") < parse("4.10"));
        assert_eq!(Version::parse("four"), None);
    }
}
