//! Answers what the agent's git asks of veilfs: to fetch, to push, to bring a file from LFS, or whether a commit is held.
//!
//! A script in the shadow writes a *request*, which is a file with one word on each line, and waits for an answer beside
//! it. So this works under `mount` as under `run`, and needs no socket. A request names a configured remote, a branch or
//! an id, and nothing else of it reaches a command outside the view.

mod lfs;
mod remote;

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, channel};

use bstr::ByteSlice;

use super::masking::Masking;
use super::repo::{REQUESTS, Repos, ShadowDir, Transfer};
use super::state::Records;
use crate::error::{Context, Error, Result};
use crate::text::shown_bytes;

/// More requests than this are left where they are until some have been answered.
const MAX_WAITING: usize = 64;

struct Request {
    file: PathBuf,
    words: Vec<String>,
}

/// What a transfer printed, and how it ended.
type Outcome = (Vec<u8>, Result<()>);

/// What is to be done next about a request.
enum Next {
    /// Answer it with these lines.
    Answer(Vec<String>),
    /// Run this and take a step, then look at the request again.
    Run(Transfer),
}

/// The requests that have been taken from the shadow and not answered yet.
pub struct Queue {
    waiting: VecDeque<Request>,
    /// Only one transfer runs at a time.
    running: Option<Running>,
    /// Wakes the worker when a transfer has ended.
    wake: Arc<dyn Fn() + Send + Sync>,
}

struct Running {
    request: Request,
    /// How many transfers have been run for the request, and what they have said.
    round: usize,
    said: Vec<u8>,
    outcome: Receiver<Outcome>,
    /// How the transfer ended, once it has.
    result: Option<Result<()>>,
}

impl Queue {
    pub fn new(wake: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self { waiting: VecDeque::new(), running: None, wake }
    }

    /// Takes the requests that are complete out of the shadow. The caller holds the lock, so no other session does.
    pub fn take(&mut self, dir: &ShadowDir) -> Result<()> {
        for request in written(dir).into_iter().take(MAX_WAITING.saturating_sub(self.waiting.len())) {
            dir.remove(&request.file)?;
            self.waiting.push_back(request);
        }
        Ok(())
    }

    pub fn has_new(&self, dir: &ShadowDir) -> bool {
        self.waiting.len() < MAX_WAITING && !written(dir).is_empty()
    }

    /// Whether a transfer has ended since this was last asked.
    pub fn notice_end(&mut self) -> bool {
        let Some(running) = self.running.as_mut().filter(|running| running.result.is_none()) else { return false };
        let (said, result) = match running.outcome.try_recv() {
            Err(TryRecvError::Empty) => return false,
            outcome => outcome.unwrap_or_else(|_| (Vec::new(), Err(Error::failure("the transfer stopped early")))),
        };
        running.said.extend(said);
        running.result = Some(result);
        true
    }
}

fn written(dir: &ShadowDir) -> Vec<Request> {
    let entries = dir.list(REQUESTS).unwrap_or_default().into_iter();
    let files = entries.map(|entry| Path::new(REQUESTS).join(entry.name)).filter(|file| file.extension().is_none());
    let request = |file: PathBuf| {
        let text = String::from_utf8(dir.read(&file).ok()??).ok()?;
        Some(Request { words: text.strip_suffix("\nend\n")?.split('\n').take(5).map(Into::into).collect(), file })
    };
    files.filter_map(request).collect()
}

/// Answers requests after one step.
pub struct Responder<'a> {
    pub repos: &'a mut Repos,
    pub records: &'a Records,
    pub masking: &'a Masking,
}

impl Responder<'_> {
    /// Answers what can be answered now, and starts the next transfer. `has_all_tips` says whether the shadow has every
    /// remote-tracking branch yet. After a step that failed, every request is answered with `failure`.
    pub fn respond(&mut self, queue: &mut Queue, has_all_tips: bool, failure: Option<&Error>) -> Result<()> {
        let failed = || failure.map_or(Ok(()), |error| Err(Error::failure(error.to_string())));
        let is_ready = has_all_tips || failure.is_some();
        if let Some(Running { request, round, said, result: Some(result), .. }) =
            queue.running.take_if(|running| running.result.is_some() && is_ready)
        {
            let next = result.and_then(|()| failed()).and_then(|()| self.next(&request, round));
            self.proceed(queue, request, round, said, next)?;
        }
        for request in std::mem::take(&mut queue.waiting) {
            match failed().and_then(|()| self.next(&request, 0)) {
                Ok(Next::Run(_)) if queue.running.is_some() => queue.waiting.push_back(request),
                next => self.proceed(queue, request, 0, Vec::new(), next)?,
            }
        }
        Ok(())
    }

    /// Decides about a request for which `round` transfers have succeeded.
    fn next(&mut self, request: &Request, round: usize) -> Result<Next> {
        match request.words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["held"] => Ok(Next::Answer(self.held())),
            ["list", remote] => Ok(Next::Answer(self.list(remote))),
            ["fetch", remote] => self.fetch(remote, round),
            ["push", remote, id, name] if round == 0 => self.push(remote, id, name).map(Next::Run),
            ["push", ..] => Ok(Next::Answer(Vec::new())),
            ["lfs", hash] => self.large_file(hash, round),
            _ => Err(Error::failure("this request is not known")),
        }
    }

    fn held(&self) -> Vec<String> {
        let holds = self.records.ledger.holds.iter().filter(|hold| !hold.for_agent.is_empty());
        let line = |hold: &super::state::Hold| {
            let (branch, why) = (&hold.held.branch, &hold.for_agent);
            format!(
                "say veilfs: the change to {branch} is held, and has not reached the project: {why}. Mend it, or ask the user to run `veilfs review`."
            )
        };
        holds.map(line).collect()
    }

    fn proceed(
        &self,
        queue: &mut Queue,
        request: Request,
        round: usize,
        said: Vec<u8>,
        next: Result<Next>,
    ) -> Result<()> {
        let lines = match next {
            Ok(Next::Answer(lines)) => lines,
            Err(error) => vec![format!("say veilfs: {}", self.masking.mask_message(&error.to_string())), "fail".into()],
            Ok(Next::Run(transfer)) => {
                let ((sender, outcome), wake) = (channel(), queue.wake.clone());
                let run = move || {
                    // Nobody listens if the session has ended meanwhile.
                    let _ = sender.send(transfer.run());
                    wake();
                };
                std::thread::Builder::new()
                    .name("git-transfer".into())
                    .spawn(run)
                    .context(|| "cannot start a thread")?;
                queue.running = Some(Running { request, round: round + 1, said, outcome, result: None });
                return Ok(());
            }
        };
        let said = self.masking.mask_text(&said);
        let said = said.lines().map(|line| format!("say {}", shown_bytes(line.trim_end())));
        let text: String = said.chain(lines).map(|line| line + "\n").collect();
        self.repos.shadow.dir.put(request.file.with_extension("answer"), text.as_bytes())
    }
}
