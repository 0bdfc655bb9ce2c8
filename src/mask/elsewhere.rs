//! Finds the secrets in a file that is no part of the project, such as an agent's settings.

use std::path::Path;

use super::masker::Masker;
use super::pass::{Content, Pass};
use crate::container::Format;
use crate::detect::{self, Span};
use crate::error::{Context, Result};

impl Masker {
    /// The masked spans of `real`, or `None` if it is withheld. `name` only selects the rules: what the policy says of
    /// the project's paths does not count. An env file keeps its names and its harmless values.
    pub fn spans_elsewhere(&self, name: &Path, real: &[u8]) -> Result<Option<Vec<Span>>> {
        if !self.masks() {
            return Ok(Some(Vec::new()));
        }
        if Format::of(name, real).is_some() {
            let is_inspected = self.protected.verdict(name, false).unscanned.is_none();
            return Ok((is_inspected && self.withheld(name, real).is_none()).then(Vec::new));
        }
        let engine = self.known.current_engine().context(|| "cannot read the store")?;
        if detect::is_env_file(name) {
            let mut scanner = engine.env_scanner(name);
            scanner.feed(real);
            return Ok(Some(scanner.finish()));
        }
        let mut pass = Pass::new(&self.store, self.searches(&engine, &[name]), Vec::new());
        pass.feed(0, real);
        Ok(Some(pass.finish(name, Content::InMemory).context(|| "cannot write to the store")?.spans))
    }
}
