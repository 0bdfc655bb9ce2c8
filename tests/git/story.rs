//! Steps and checks that the git tests share.

use crate::common::{Ran, Shop, assert_no_secret, eventually, isolated};

/// Everything that the agent can get out of its repository, by git or from the files.
pub const DUMP: &str = "git cat-file --batch-all-objects --batch
git --no-replace-objects cat-file --batch-all-objects --batch
find .git -type f -print -exec cat {} +";

/// Runs `test` on the shop with everything committed, after `prepare` has run in the project and the view is mounted.
pub fn mounted(prepare: &str, test: impl FnOnce(&mut Shop)) {
    isolated(|shop| {
        shop.commit_all();
        shop.outside(prepare).ok();
        shop.mount();
        test(shop);
    });
}

impl Shop {
    pub fn dump(&self) -> String {
        self.inside(DUMP).ok()
    }

    /// Waits until `script` prints `expected` in the project.
    #[track_caller]
    pub fn await_outside(&self, script: &str, expected: &str) {
        eventually(&format!("`{script}` gives {expected:?} outside"), || {
            self.outside(script).out.trim_end() == expected
        });
    }

    #[track_caller]
    pub fn await_inside(&self, script: &str, expected: &str) {
        eventually(&format!("`{script}` gives {expected:?} inside"), || self.inside(script).out.trim_end() == expected);
    }

    /// Waits until the project is on the agent's branch, with the agent's commits.
    #[track_caller]
    pub fn await_landing(&self) {
        let position = "git branch --show-current; git log --format='%s %at'";
        // Older history may still be arriving in the view, so what it shows now is only the start of the whole.
        let start = self.inside(position).ok();
        eventually(&format!("the project is at {start:?}"), || {
            let real = self.outside(position).out;
            real.starts_with(&start) && real == self.inside(position).out
        });
    }

    /// Does the same for the newest commit alone, for a view that has less history than the project.
    #[track_caller]
    pub fn await_landing_of_head(&self) {
        let position = "git log -1 --format='%s %at'";
        self.await_outside(position, self.inside(position).ok().trim_end());
    }

    /// Waits until the view is on the user's branch and commit.
    #[track_caller]
    pub fn await_same_head(&self) {
        self.await_same_head_in(".");
    }

    #[track_caller]
    pub fn await_same_head_in(&self, dir: &str) {
        eventually(&format!("both sides have one HEAD in {dir}"), || {
            let branch = format!("cd {dir}; git branch --show-current");
            let real = self.outside(&format!("git -C {dir} rev-parse HEAD")).out;
            let expected = self.outside(&branch).out + &self.shown_id(dir, &real);
            self.inside(&format!("{branch}; git rev-parse HEAD")).out == expected
        });
    }

    /// Returns the line with the id that the real commit `real` has in the view's repository at `dir`.
    pub fn shown_id(&self, dir: &str, real: &str) -> String {
        self.inside(&format!("git -C {dir} rev-parse -q --verify refs/replace/{0} || echo {0}", real.trim())).out
    }

    /// Runs a script in a sandbox.
    pub fn run(&self, script: &str) -> Ran {
        self.veilfs(&["run", "--", "bash", "-ec", script])
    }

    /// Adds to the user's own policy, which is trusted.
    pub fn set_policy(&self, text: &str) {
        std::fs::create_dir_all(self.home.join(".config/veilfs")).unwrap();
        std::fs::write(self.home.join(".config/veilfs/config.toml"), text).unwrap();
    }

    /// Both sides are clean, the real repository is sound and has no placeholder, and the shadow has no secret.
    #[track_caller]
    pub fn assert_all_is_well(&self) {
        assert_eq!(self.outside("git --no-optional-locks status --porcelain").ok(), "");
        assert_eq!(self.inside("git --no-optional-locks status --porcelain").ok(), "");
        self.assert_sound();
        assert_no_secret(self.dump());
    }

    #[track_caller]
    pub fn assert_sound(&self) {
        let history = self.outside("git fsck --strict --no-dangling && git log -p --all").ok();
        assert!(!history.to_lowercase().contains("redacted"), "a placeholder was committed:\n{history}");
    }

    /// The id and reason of each held change.
    pub fn held(&self) -> Vec<(String, String)> {
        let report: serde_json::Value = serde_json::from_str(&self.veilfs(&["review", "--json"]).out).unwrap();
        let text = |item: &serde_json::Value, key: &str| item[key].as_str().unwrap().to_owned();
        let commits = report.as_array().unwrap().iter().filter(|item| item["kind"] == "commits");
        commits.map(|item| (text(item, "id"), text(item, "summary"))).collect()
    }

    /// Waits for a change that is held for `reason`, and returns its id.
    #[track_caller]
    pub fn await_held(&self, reason: &str) -> String {
        let find = || self.held().into_iter().find(|(_, given)| given.contains(reason));
        eventually(&format!("a change is held with {reason:?}"), || find().is_some());
        find().unwrap().0
    }

    #[track_caller]
    pub fn accept(&self, id: &str) -> String {
        self.veilfs(&["review", "--accept", id]).ok()
    }

    #[track_caller]
    pub fn reject(&self, id: &str) -> String {
        self.veilfs(&["review", "--discard", id]).ok()
    }

    pub fn real_head(&self) -> String {
        self.outside("git rev-parse HEAD").ok()
    }
}
