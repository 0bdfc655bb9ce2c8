//! Guesses from a finding's path and kind whether it is harmless. The guess only decides what the user is offered.

use std::path::Path;

use bstr::ByteSlice;

use crate::detect::{self, Engine, Span};

/// A file is test data if one of these is a word of its path.
const TEST_WORDS: &str = "test tests testing testdata spec specs e2e fixture fixtures mock mocks example examples sample \
    samples demo doc docs readme changelog bench benches benchmarks conftest";
/// A file holds defaults for development if it is an env file, or if one of these is a word of its path.
const DEFAULTS_WORDS: &str = "compose devcontainer workflows ci dev development";
/// No file with one of these in its path is offered as harmless.
const REAL_WORDS: &str = "prod production staging live";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Group {
    Tests,
    Defaults,
    MayBeReal,
}

fn has_word(path: &Path, words: &str) -> bool {
    let path = path.to_string_lossy().to_lowercase();
    path.split(|c: char| !c.is_alphanumeric()).any(|word| words.split(' ').any(|listed| listed == word))
}

impl Group {
    pub fn title(self) -> &'static str {
        match self {
            Self::Tests => "In tests and examples",
            Self::Defaults => "Defaults for development",
            Self::MayBeReal => "May be real",
        }
    }

    /// The group of a file that is judged whole.
    pub(super) fn of_file(path: &Path) -> Self {
        if has_word(path, TEST_WORDS) && !has_word(path, REAL_WORDS) { Self::Tests } else { Self::MayBeReal }
    }

    pub(super) fn of_value(path: &Path, span: &Span, value: &[u8]) -> Self {
        let is_default = || {
            let is_made_up = |word: &[u8]| {
                let is_address = word.split_once_str("@").is_some_and(|(_, domain)| domain.contains(&b'.'));
                Engine::is_human_password(word) && !is_address || detect::is_unguessable(word)
            };
            let mut words = value.split(u8::is_ascii_whitespace).filter(|word| !word.starts_with(b"http"));
            (detect::is_env_file(path) || has_word(path, DEFAULTS_WORDS)) && !span.strong && !words.any(is_made_up)
        };
        match Self::of_file(path) {
            _ if detect::is_issued(span) || has_word(path, REAL_WORDS) => Self::MayBeReal,
            Self::MayBeReal if is_default() => Self::Defaults,
            group => group,
        }
    }
}
