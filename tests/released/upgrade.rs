//! A user who has just upgraded: the project and the home are as a release left them, and the program is today's.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, UnmountFlags};
use serde_json::Value;

use crate::common::{Ran, Shop};

/// The directory that holds the project and the home, as in `project.sh`.
const TOP: &str = "/srv";

pub struct Upgrade<'a> {
    shop: &'a Shop,
    /// The JSON values that the release printed, by the name of their file.
    pub printed: BTreeMap<String, Vec<Value>>,
}

/// Runs `story` once for each pinned release, each time on an empty filesystem in the test's own mount namespace.
pub fn after_each_release(shop: &Shop, story: impl Fn(&Upgrade)) {
    let releases = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/releases");
    let releases: Vec<PathBuf> = fs::read_dir(releases).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!releases.is_empty());
    for release in releases {
        println!("upgrading from {}", release.display());
        let home = fs::read(release).unwrap();
        rustix::mount::mount("none", TOP, "tmpfs", MountFlags::empty(), None).unwrap();
        fs::write(Path::new(TOP).join("home.tar.gz"), home).unwrap();
        fs::write(Path::new(TOP).join("project.sh"), include_str!("project.sh")).unwrap();
        let unpack = "source project.sh; rebuild_project; tar -xpzf ../home.tar.gz --no-same-owner -C ~";
        shop.shell(Path::new(TOP), unpack).ok();
        let outputs = fs::read_dir(Path::new(TOP).join("home/printed")).unwrap().map(Result::unwrap);
        let printed = outputs
            .map(|file| (file.file_name().into_string().unwrap(), values(&fs::read_to_string(file.path()).unwrap())))
            .collect();
        story(&Upgrade { shop, printed });
        rustix::mount::unmount(TOP, UnmountFlags::DETACH).unwrap();
    }
}

impl Upgrade<'_> {
    /// Runs a script in the real project. It can use the variables and functions of `project.sh`.
    pub fn user(&self, script: &str) -> Ran {
        self.shop.shell(Path::new(TOP), &format!("source project.sh; cd $PROJECT\n{script}"))
    }

    /// Runs a script in the sandbox, and checks that nothing it prints is a secret.
    #[track_caller]
    pub fn agent(&self, script: &str) -> Ran {
        let script = shlex::try_quote(script).unwrap();
        let ran = self.user(&format!("veilfs run --quiet --agent robot -- bash -ec {script}"));
        fs::write(Path::new(TOP).join("output"), ran.to_string()).unwrap();
        self.user("holds_no_secret < ../output").ok();
        ran
    }

    /// What the agent read under the release.
    #[track_caller]
    pub fn seen(&self, name: &str) -> String {
        self.user(&format!("cat ~/seen/{name}")).ok()
    }

    /// Asserts the content of a real file. The variables of `project.sh` are expanded in `expected`.
    #[track_caller]
    pub fn assert_real(&self, path: &str, expected: &str) {
        assert_eq!(self.user(&format!("cat {path}")).ok(), self.user(&format!("printf %s \"{expected}\"")).ok());
    }

    /// The id under which the release's `veilfs review` listed the item for `path`.
    #[track_caller]
    pub fn old_id(&self, path: &str) -> String {
        let listed = &self.printed["review.json"][0];
        let item = listed.as_array().unwrap().iter().find(|item| item["path"] == path).unwrap();
        item["id"].as_str().unwrap().to_owned()
    }

    /// The kind and path of each item that awaits review now, sorted.
    #[track_caller]
    pub fn pending(&self) -> Vec<String> {
        let listed = values(&self.user("veilfs review --json").ok()).remove(0);
        let name = |item: &Value| format!("{} {}", item["kind"].as_str().unwrap(), item["path"].as_str().unwrap());
        let mut names: Vec<String> = listed.as_array().unwrap().iter().map(name).collect();
        names.sort();
        names
    }
}

/// The JSON values in `text`, which follow each other with only white space between them.
pub fn values(text: &str) -> Vec<Value> {
    serde_json::Deserializer::from_str(text).into_iter().map(Result::unwrap).collect()
}
