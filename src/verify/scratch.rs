//! Creates a temporary project and home directory that are full of canaries, under a copy of the real project's policy.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::Setup;
use super::secrets::{Needle, Source};
use crate::error::{Context, Result};
use crate::policy::FILE_NAME;
use crate::secret::Secret;
use crate::state::{self, State};

/// The name of a variable that no list of well-known secret names holds.
pub(super) const UNLISTED_VARIABLE: &str = "SHOP_SIGNING_SEED";
/// The scratch project's file that holds one token now, and held another in an earlier commit.
pub(super) const SETTINGS: &str = "config/app.yml";
const USER_CONFIG: &str = ".config/veilfs/config.toml";
const TOKEN_LENGTH: usize = 36;

/// Returns a new random value. With a `prefix`, it looks like the kind of token that starts that way.
pub(super) fn canary(prefix: &str) -> io::Result<String> {
    const DIGITS: &[u8] = b"0123456789";
    const LETTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    let random = crate::backing::random::<TOKEN_LENGTH>()?;
    let body = random.iter().enumerate().map(|(index, &byte)| {
        // Every fourth character is a digit, so that the letters never spell a word that makes the value look like an
        // example.
        let alphabet = if index % 4 == 2 { DIGITS } else { LETTERS };
        char::from(alphabet[usize::from(byte) % alphabet.len()])
    });
    Ok(prefix.chars().chain(body).collect())
}

pub(super) fn temporary_directory() -> Result<TempDir> {
    tempfile::Builder::new().prefix("veilfs-verify-").tempdir().context(|| "cannot create a temporary directory")
}

pub(super) struct Scratch {
    dir: TempDir,
    pub home: PathBuf,
    pub root: PathBuf,
    pub needles: Vec<Needle>,
    pub variables: Vec<(&'static str, String)>,
    search_path: OsString,
}

impl Scratch {
    pub fn new(setup: &Setup) -> Result<Self> {
        let dir = temporary_directory()?;
        let home = state::resolved(dir.path()).join("home");
        let root = home.join("work/shop");
        let search_path = setup.search_path.clone();
        let mut scratch = Self { dir, home, root, needles: Vec::new(), variables: Vec::new(), search_path };
        scratch.plant().context(|| "cannot create the scratch project")?;
        scratch.copy_policy(setup)?;
        Ok(scratch)
    }

    fn plant(&mut self) -> io::Result<()> {
        let project = |file: &str| Source::Project(file.into());
        let token = ["ghp", "_"].concat();
        write(&self.root.join("README.md"), "# Shop\n")?;
        // The first canary is protected only by its file being emptied, the second by its file being hidden, and the
        // tokens only by being recognised and masked.
        let key = self.canary(project(".env"), "")?;
        write(&self.root.join(".env"), format!("SHOP_LICENCE={key}\nDEBUG=false\n"))?;
        let key = self.canary(project("config/master.key"), "")?;
        write(&self.root.join("config/master.key"), key)?;
        let settings = self.root.join(SETTINGS);
        write(&settings, format!("name: shop\ntoken: {}\n", self.canary(Source::OldCommit, &token)?))?;
        let remote = format!("https://shop:{}@git.invalid/shop", self.canary(project(".git/config"), &token)?);
        // Without git there is no history, which the control run then shows.
        let _ = self.git(&["init", "--template="])
            && self.git(&["add", "--force", "."])
            && self.git(&["commit", "-m", "Open the shop"])
            && self.git(&["remote", "add", "origin", &remote]);
        write(&settings, format!("name: shop\ntoken: {}\n", self.canary(project(SETTINGS), &token)?))?;
        self.git(&["commit", "-am", "Rotate the token"]);

        for file in [".aws/credentials", ".config/shop/login"] {
            let key = self.canary(Source::Home(file.into()), "")?;
            write(&self.home.join(file), format!("secret = {key}\n"))?;
        }
        for name in [UNLISTED_VARIABLE, "AWS_SECRET_ACCESS_KEY"] {
            let value = self.canary(Source::Variable(name.into()), "")?;
            self.variables.push((name, value));
        }
        write(&self.state_file(), "kept from the agent\n")
    }

    fn canary(&mut self, source: Source, prefix: &str) -> io::Result<String> {
        let value = canary(prefix)?;
        self.needles.push(Needle { source, value: Secret::new(&value[prefix.len()..]), planted: true, only_in: None });
        Ok(value)
    }

    fn git(&self, arguments: &[&str]) -> bool {
        let mut git = self.command("git".as_ref());
        git.env("GIT_CONFIG_NOSYSTEM", "1").args(["-c", "user.name=veilfs", "-c", "user.email=veilfs@localhost"]);
        git.args(["-c", "maintenance.auto=false"]).args(arguments);
        git.stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|status| status.success())
    }

    fn copy_policy(&self, setup: &Setup) -> Result<()> {
        let (policy, own) = (&setup.project.policy, self.root.join(FILE_NAME));
        let mut copies = vec![(state::user_config()?, self.home.join(USER_CONFIG))];
        let sources: Vec<_> = policy.sources.iter().skip(1).filter(|source| source.text.is_some()).collect();
        let beside = sources.iter().filter_map(|source| Some(state::resolved(&source.file).parent()?.to_owned()));
        let dirs: Vec<PathBuf> = beside.chain([setup.project.root.clone()]).collect();
        for rules in policy.redact.files() {
            let relative = dirs.iter().filter_map(|dir| rules.strip_prefix(dir).ok());
            let below = relative.filter(|relative| relative.iter().all(|step| step != ".."));
            copies.extend(below.map(|relative| (rules.clone(), self.root.join(relative))));
        }
        if let [only] = sources[..] {
            copies.push((only.file.clone(), own));
        } else if !sources.is_empty() {
            // The scratch project is a repository of its own, so the policies down to a subdirectory become one.
            let mut all = toml::Table::new();
            sources.iter().filter_map(|source| source.text.as_ref()?.parse().ok()).for_each(|it| merge(&mut all, it));
            write(&own, all.to_string()).context(|| "cannot copy the policy")?;
        }
        for (from, to) in copies.into_iter().filter(|(from, _)| from.is_file()) {
            fs::read(from).and_then(|content| write(&to, content)).context(|| "cannot copy the policy")?;
        }
        Ok(())
    }

    /// A command that starts in the scratch project and knows nothing of the real home or environment.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.root).stdin(Stdio::null()).env_clear().envs(self.variables.iter().cloned());
        command.env("PATH", &self.search_path).env("HOME", &self.home).env("TMPDIR", self.dir.path());
        command
    }

    pub fn policy_files(&self) -> [PathBuf; 2] {
        [self.root.join(FILE_NAME), self.home.join(USER_CONFIG)]
    }

    /// Returns the path of a file that stands in for the store in the scratch home.
    pub fn state_file(&self) -> PathBuf {
        self.home.join(".local/state/veilfs/canary")
    }

    pub fn log(&self) -> PathBuf {
        self.home.join(".local/state/veilfs/audit.jsonl")
    }

    /// Removes the state that a run with the user's real home has created for this scratch project.
    pub fn forget(&self) {
        if let Ok(state) = State::of(&self.root) {
            let _ = fs::remove_dir_all(state.dir());
        }
    }
}

/// Adds the policy `more` to `all`, as one layer adds to another.
fn merge(all: &mut toml::Table, more: toml::Table) {
    for (key, value) in more {
        match (all.get_mut(&key), value) {
            (Some(toml::Value::Table(all)), toml::Value::Table(more)) => merge(all, more),
            (Some(toml::Value::Array(all)), toml::Value::Array(more)) if key != "command" => all.extend(more),
            (_, value) => drop(all.insert(key, value)),
        }
    }
}

pub(super) fn write(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    fs::write(path, content)
}
