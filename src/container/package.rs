//! Decides which entries of a software package are public.
//!
//! Published jars, wheels and npm tarballs are full of test keys, examples in comments and messages such as
//! `password=Password`. Withholding them would stop builds and protect nothing. So such entries are judged as an
//! installed package's files are: only providers' token formats and the project's known values count. A package's
//! settings files are always judged in full, since the package may be the user's own.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::ByteSlice;

use crate::detect::Kind;

/// A data file in a library that is larger than this is no settings file.
const MAX_SETTINGS: usize = 64 << 10;

const PACKAGES: &str = "jar war ear aar jmod whl egg crate gem nupkg";
const OUTPUT_DIRS: &str = "target build dist out";
/// Where builds put their copies of libraries. Gradle puts its own output in `libs`.
const LIBRARY_DIRS: &str = "lib deps dependency dependencies";
const PUBLIC_DIRS: &str = "test tests testing __tests__ spec fixtures testdata example examples doc docs maven";
const PUBLIC_WORDS: &str =
    "example examples readme changelog metadata pkg messages strings localstrings bundle labels gui";
const LANGUAGES: &str = "ar cs da de el en es fi fr he hu it ja ko nl no pl pt ro ru sv tr uk zh";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Package {
    /// It lies where the project's build leaves its output, so its code is the user's.
    Built,
    Library,
}

fn listed(list: &str, word: &[u8]) -> bool {
    list.split(' ').any(|listed| listed.as_bytes().eq_ignore_ascii_case(word))
}

fn has_dir(list: &str, path: &Path) -> bool {
    path.parent().is_some_and(|dir| dir.iter().any(|name| listed(list, name.as_bytes())))
}

impl Package {
    /// What the archive at `path` is, if it is a package.
    pub fn at(path: &Path) -> Self {
        let in_library_dir =
            path.parent().and_then(Path::file_name).is_some_and(|it| listed(LIBRARY_DIRS, it.as_bytes()));
        // `npm pack` leaves its output at the top of the project.
        let packed = path.parent() == Some(Path::new("")) && path.extension().is_some_and(|it| it == "tgz");
        if packed || (has_dir(OUTPUT_DIRS, path) && !in_library_dir) { Self::Built } else { Self::Library }
    }

    /// Whether `archive` is a package, going by its name and the name of one `entry`.
    pub fn is_one(archive: &Path, entry: &Path) -> bool {
        let name = archive.file_name().unwrap_or_default().as_bytes();
        let is_version = |text: &[u8]| {
            let numbers: Vec<_> =
                text.split_str(".").take_while(|it| it.first().is_some_and(u8::is_ascii_digit)).collect();
            (2..=4).contains(&numbers.len()) && numbers[0].len() < 4
        };
        let is_tarball = name.ends_with(b".tgz") || name.ends_with(b".tar");
        archive.extension().is_some_and(|extension| listed(PACKAGES, extension.as_bytes()))
            || entry.starts_with("package")
            || (is_tarball && name.split_str("-").skip(1).any(is_version))
    }

    /// Whether the entry `name`, of `size` bytes, is public.
    pub fn publishes(self, name: &Path, size: usize) -> bool {
        let file = name.file_name().unwrap_or_default().as_bytes();
        let mut words = file.split(|byte| b".-_".contains(byte));
        let translated = file.ends_with(b".properties")
            && file.split(|byte| b"._".contains(byte)).skip(1).any(|word| listed(LANGUAGES, word));
        let extension = name.extension().unwrap_or_default();
        let is_code = Kind::of(&Path::new("a").with_extension(extension)) == Kind::of(Path::new("a.js"))
            && !file.contains_str("settings");
        let is_data = listed("json txt csv", extension.as_bytes()) && (size > MAX_SETTINGS || has_dir("data", name));
        has_dir(PUBLIC_DIRS, name)
            || translated
            || words.any(|word| listed(PUBLIC_WORDS, word))
            || (self == Self::Library && (is_code || is_data))
    }
}
