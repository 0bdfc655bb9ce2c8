//! Gives the agent's LFS the content of a file that the shadow has a pointer to.

use super::{Next, Responder};
use crate::error::{Error, Result};
use crate::git::format::{Id, MAX_OBJECT, Pointer};
use crate::git::repo::{REQUESTS, Transfer};
use crate::git::state::Large;

impl Responder<'_> {
    pub(super) fn large_file(&mut self, hash: &str, round: usize) -> Result<Next> {
        let known = Id::parse(hash).and_then(|hash| self.records.id_map.large.get(&hash));
        let Large { path, real: pointer, shadow } = known.ok_or_else(|| Error::failure("no commit has this file"))?;
        let (real, refuse) = (&self.repos.real, |why| Err(Error::failure(format!("{path} {why}"))));
        if pointer.size > MAX_OBJECT {
            return refuse("is larger than 256 MiB, so only the user can check it out");
        }
        let Some(content) = real.large_content(*pointer) else {
            let remotes = real.config.remotes();
            let remote = remotes.get("origin").or(remotes.first()).filter(|_| round == 0);
            let Some(remote) = remote else { return refuse("is not in the project's LFS") };
            return Transfer::default().then(real, remote, &["lfs", "smudge"], pointer.bytes()).map(Next::Run);
        };
        let shown = self.masking.render(path, &content);
        let shown = shown.as_ref().unwrap_or(&content);
        if self.masking.withholds(path, &content) || Pointer::to(shown) != *shadow {
            return refuse("holds a secret, so only the user can check it out");
        }
        self.masking.allow(path, &content);
        self.repos.shadow.dir.put(format!("{REQUESTS}/{}.content", shadow.hash), shown)?;
        Ok(Next::Answer(Vec::new()))
    }
}
