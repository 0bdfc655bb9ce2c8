//! Decides from a file's path what kind of text it holds.
//!
//! The same line means different things in different files. `password: admin` is a secret in a YAML file, but probably
//! an example in a manual.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::ByteSlice;

use super::inert::listed;
use super::names::{self, Meaning};
use super::texture::head;

/// Directories in which each file is one secret, whatever its name.
const SECRET_DIRECTORIES: &str = "secrets .secrets secret credentials .credentials creds passwords tokens";

/// The kind of text in a file. It decides how much a value must look like a secret when its name suggests one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Syntax {
    /// In YAML, INI and properties files, any password is masked, quoted or not.
    Config,
    /// In JSON, TOML, XML, HCL and files such as `settings.py`, any password inside a string or an element is masked.
    Quoted,
    /// In other code that holds settings, a password inside a string is masked unless it is a toy or a name.
    Settings,
    /// In shell scripts, any password in `NAME=value` is masked. The rest is treated as `Text`.
    Shell,
    /// In logs, notes and output, a password is masked unless it reads as prose or code.
    #[default]
    Text,
    /// Published documentation is treated as `Text`, but values that are quoted or made of words count as examples.
    Manual,
    /// In a command line, whatever follows a name that suggests a secret is masked.
    Command,
    /// In templates, translations and notebooks, only random values are masked.
    Sample,
    /// In source code, only random values inside strings are masked.
    Source,
    /// A binary file is treated as `Source`, but nothing needs to separate a token from the bytes around it.
    Binary,
    /// In lock files, names are ignored, because they are the names of packages.
    Lock,
    /// In installed packages, only providers' token formats are masked. Their keys and passwords are public, and tools
    /// may verify their checksums.
    Dependency,
}

/// What a file's name says about how its values are laid out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Layout {
    #[default]
    Free,
    /// The file is source code that holds a project's settings.
    Settings,
    /// The file is one table, as a CSV file is.
    Table,
    /// The file holds just a value, or a list of values, with this meaning.
    Lone(Meaning),
}

/// Everything about a path that affects what is found in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kind(pub(super) Syntax, pub(super) Layout);

impl Kind {
    /// `path` is relative to the project.
    pub fn of(path: &Path) -> Self {
        let path = path.as_os_str().as_bytes();
        let (dir, name) = path.rsplit_once_str("/").unwrap_or((b"", path));
        let name = name.to_ascii_lowercase();
        let name = without_backup_suffix(&name);
        let (stem, extension) = name.rsplit_once_str(".").unwrap_or((name, b""));
        if is_dependency(dir, extension) {
            return Self(Syntax::Dependency, Layout::Free);
        }
        let translated = || dir.split_str("/").any(|part| listed("locale locales i18n l10n lang translations", part));
        let syntax = match by_name(name, stem).unwrap_or_else(|| by_extension(stem, extension)) {
            Syntax::Config | Syntax::Quoted | Syntax::Shell if is_template(stem) || translated() => Syntax::Sample,
            Syntax::Text if extension == b"md" && dir.split_str("/").any(|part| listed("doc docs", part)) => {
                Syntax::Manual
            }
            syntax => syntax,
        };
        let layout = match syntax {
            Syntax::Source if holds_settings(dir, stem, extension) && !is_template(stem) => Layout::Settings,
            Syntax::Text if listed("csv tsv psv tab", extension) && !translated() => Layout::Table,
            Syntax::Text | Syntax::Config if !is_template(stem) => {
                lone_meaning(dir, name).map_or(Layout::Free, Layout::Lone)
            }
            _ => Layout::Free,
        };
        Self(syntax, layout)
    }
}

impl Syntax {
    pub fn is_code(self) -> bool {
        matches!(self, Self::Source | Self::Binary)
    }

    /// Whether a value is always in a string, so that a bare word is a variable or a keyword.
    pub fn needs_quotes(self) -> bool {
        self.is_code() || matches!(self, Self::Quoted | Self::Settings)
    }

    /// Returns a better guess from the start of the file's content, if the file's name gave no clue.
    pub fn refined(self, text: &[u8]) -> Self {
        let start = head(text, 256);
        match start.strip_prefix(b"#!").and_then(|script| script.lines().next()) {
            _ if self == Self::Source && start.contains(&0) => Self::Binary,
            _ if self != Self::Text => self,
            Some(program) if program.contains_str("sh") => Self::Shell,
            Some(_) => Self::Source,
            // A log that was truncated under its writer starts with zeros, and is still text.
            None if start.contains(&0) && start.iter().any(|&byte| byte != 0) => Self::Binary,
            None => self,
        }
    }
}

fn without_backup_suffix(name: &[u8]) -> &[u8] {
    let suffixes = ["~", ".bak", ".backup", ".orig", ".old", ".save", ".local", ".tmp", ".j2", ".erb"];
    suffixes.iter().find_map(|suffix| name.strip_suffix(suffix.as_bytes())).unwrap_or(name)
}

fn is_dependency(dir: &[u8], extension: &[u8]) -> bool {
    let mut parts = dir.split_str("/");
    while let Some(part) = parts.next() {
        match part {
            // Tools keep what they build from the project in `node_modules/.cache` and its like.
            b"node_modules" => return parts.next().is_some_and(|next| next == b".pnpm" || !next.starts_with(b".")),
            b"site-packages" | b"dist-packages" | b"bower_components" | b".pnpm-store" => return true,
            // People also keep their suppliers' keys and settings in a directory of this name.
            b"vendor" => {
                let rest: Vec<_> = parts.collect();
                let tested = rest.iter().any(|part| part.starts_with(b"test") || listed("examples fixtures", part));
                return tested || !rest.is_empty() && by_extension(b"", extension) == Syntax::Source;
            }
            _ => {}
        }
    }
    false
}

fn has_word(name: &[u8], words: &str) -> bool {
    name.split(|byte| b".-_".contains(byte)).any(|part| listed(words, part))
}

fn is_template(stem: &[u8]) -> bool {
    has_word(stem, "example examples sample schema messages strings")
}

/// Whether a file of source code is where a project keeps its settings, as `settings/production.py` is.
fn holds_settings(dir: &[u8], stem: &[u8], extension: &[u8]) -> bool {
    let is_script = matches!(extension, b"js" | b"mjs" | b"cjs" | b"ts");
    if !is_script && !matches!(extension, b"py" | b"rb" | b"php" | b"exs" | b"lua" | b"groovy" | b"kts") {
        return false;
    }
    // In a web application, a directory named `settings` holds the pages on which users change theirs.
    let is_place = |part| listed("config conf environments", part) || !is_script && part == b"settings";
    let last = stem.rsplit(|byte| b".-_".contains(byte)).next().unwrap_or_default();
    let is_named = listed("settings config conf secrets credentials knexfile ormconfig gradle", last)
        || stem.starts_with(b"settings_")
        || stem.starts_with(b"config.");
    (is_named || dir.rsplit_str("/").take(2).any(is_place)) && !has_word(stem, "test tests spec")
}

/// Returns the meaning of a file's whole content, if its name or else its directory's says that it is a secret.
fn lone_meaning(dir: &[u8], name: &[u8]) -> Option<Meaning> {
    let stem = name.strip_suffix(b".txt").unwrap_or(name);
    let in_directory = || dir.rsplit_str("/").take(2).any(|part| listed(SECRET_DIRECTORIES, part));
    let is_plain = !stem[stem.len().min(1)..].contains(&b'.');
    match names::group_meaning(stem) {
        // Another extension, as in `password.md`, says that the file is about passwords.
        Some(meaning) if is_plain || stem.rsplit_str(".").next().and_then(names::meaning).is_some() => Some(meaning),
        _ => (is_plain && in_directory() && !names::is_descriptive(stem) && !names::is_public_part(stem))
            .then_some(Meaning::Doubtful),
    }
}

fn by_name(name: &[u8], stem: &[u8]) -> Option<Syntax> {
    Some(match name {
        b"package-lock.json"
        | b"npm-shrinkwrap.json"
        | b"pnpm-lock.yaml"
        | b"go.sum"
        | b".terraform.lock.hcl"
        | b".cargo-checksum.json"
        | b"packages.lock.json"
        | b"record"
        | b".secrets.baseline"
        | b"tokenizer.json"
        | b"vocab.json"
        | b"google-services.json"
        | b"googleservice-info.plist" => Syntax::Lock,
        b"wp-config.php" | b"config.php" | b"config.inc.php" | b"settings.php" | b"local_settings.py"
        | b"settings.py" | b"jenkinsfile" | b"vagrantfile" | b"fastfile" | b"rakefile" | b"gemfile" | b"podfile" => {
            Syntax::Quoted
        }
        b"config" | b"credentials" | b"talosconfig" | b".s3cfg" | b".boto" | b".databrickscfg" | b".gitconfig"
        | b".dockercfg" | b".pypirc" | b".pgpass" => Syntax::Config,
        b"makefile" | b"justfile" | b"procfile" | b"containerfile" | b".profile" | b".bash_profile" | b".bashrc"
        | b".zshrc" | b".zshenv" | b".envrc" | b"crontab" => Syntax::Shell,
        _ if stem.ends_with(b".secret") && name.ends_with(b".exs") => Syntax::Quoted,
        _ if name.starts_with(b".env") && has_word(name, "example sample template") => Syntax::Sample,
        b"metadata" | b"pkg-info" => Syntax::Manual,
        _ if listed("readme changelog changes history", stem)
            && by_extension(stem, &name[name.len().min(stem.len() + 1)..]) == Syntax::Text =>
        {
            Syntax::Manual
        }
        _ if name.starts_with(b"dockerfile") => Syntax::Shell,
        _ if name.starts_with(b"kubeconfig") => Syntax::Config,
        _ => return None,
    })
}

fn by_extension(stem: &[u8], extension: &[u8]) -> Syntax {
    match extension {
        b"yml" | b"yaml" | b"ini" | b"cfg" | b"conf" | b"cnf" | b"properties" | b"env" | b"ovpn" | b"service"
        | b"secrets" | b"xcconfig" => Syntax::Config,
        b"json" | b"jsonc" | b"json5" | b"jsonl" | b"toml" | b"xml" | b"config" | b"plist" | b"tf" | b"tfvars"
        | b"tfstate" | b"hcl" | b"har" | b"gradle" | b"publishsettings" | b"pubxml" | b"csproj" | b"nix"
        | b"ndjson" | b"sbt" | b"rake" | b"gemspec" | b"ru" | b"bicep" => Syntax::Quoted,
        b"sh" | b"bash" | b"zsh" | b"fish" | b"ksh" | b"ps1" | b"psm1" | b"bat" | b"cmd" | b"mk" | b"dockerfile" => {
            Syntax::Shell
        }
        b"example" | b"sample" | b"template" | b"tmpl" | b"tpl" | b"dist" | b"defaults" | b"schema" | b"po"
        | b"pot" | b"arb" | b"xlf" | b"resx" | b"ftl" | b"ipynb" | b"snap" | b"sql" => Syntax::Sample,
        b"rst" | b"mdx" | b"adoc" => Syntax::Manual,
        b"lock" | b"lockb" | b"sum" => Syntax::Lock,
        b"js" | b"mjs" | b"cjs" | b"jsx" | b"ts" | b"mts" | b"cts" | b"tsx" | b"map" | b"vue" | b"svelte"
        | b"astro" | b"py" | b"pyi" | b"pyx" | b"rs" | b"go" | b"c" | b"h" | b"cc" | b"cpp" | b"cxx" | b"hh"
        | b"hpp" | b"m" | b"mm" | b"java" | b"kt" | b"kts" | b"scala" | b"groovy" | b"clj" | b"cs" | b"fs" | b"vb"
        | b"swift" | b"dart" | b"rb" | b"php" | b"pl" | b"pm" | b"lua" | b"r" | b"jl" | b"ex" | b"exs" | b"erl"
        | b"hs" | b"ml" | b"zig" | b"nim" | b"sol" | b"el" | b"vim" | b"tcl" | b"s" | b"asm" | b"proto"
        | b"graphql" | b"gql" | b"prisma" | b"html" | b"htm" | b"css" | b"scss" | b"less" | b"svg" | b"flow"
        | b"coffee" | b"cmake" | b"bzl" | b"d" | b"o" | b"a" | b"so" | b"rlib" | b"rmeta" | b"class" | b"pyc"
        | b"wasm" => Syntax::Source,
        _ if stem.is_empty() && extension.ends_with(b"rc") || stem.starts_with(b".env") => Syntax::Config,
        _ => Syntax::Text,
    }
}

/// Whether an emptied file has dotenv syntax, as opposed to `.netrc` or a history.
pub(crate) fn is_env_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes().to_ascii_lowercase();
    let is_env = |part| listed("env envbak envold envrc flaskenv renviron secrets", part);
    name.starts_with(b".dev.vars") || name.split(|byte| !byte.is_ascii_alphabetic()).any(is_env)
}
