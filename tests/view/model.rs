//! Random agent operations, outside edits that may race them, crashes and remounts, against a model of the view.
//!
//! After each step no secret is readable, each is in a real file or the store, the view holds what the model says, and
//! the real file holds that with its placeholders restored. No placeholder ever stands for two values.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bstr::ByteSlice;
use fastrand::Rng;

const NAMES: [&str; 4] = ["app.yml", "app.yml.tmp", "notes.txt", "main.rs"];
const DIRS: [&str; 2] = ["conf", "etc"];

/// A view, with or without a mount. Paths are relative to the project.
pub trait Driver {
    fn real(&self) -> PathBuf;
    fn journal(&self) -> PathBuf;
    fn read(&mut self, path: &str) -> Vec<u8>;
    /// Creates or truncates the file.
    fn create(&mut self, path: &str);
    fn write(&mut self, path: &str, offset: usize, pieces: &mut dyn Iterator<Item = &[u8]>);
    fn resize(&mut self, path: &str, size: usize);
    fn punch(&mut self, path: &str, offset: usize, length: usize);
    fn unlink(&mut self, path: &str);
    fn rename(&mut self, from: &str, to: &str);
    fn restart(&mut self, crash: bool);
    fn append(&mut self, path: &str, data: &[u8]);
}

type Bytes = Vec<u8>;

/// Ends another thread's loop when it is dropped, as it is after a panic too.
pub struct Stop<'a>(pub &'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

struct Model<'a> {
    driver: &'a mut dyn Driver,
    rng: Rng,
    dir: &'static str,
    views: BTreeMap<String, Bytes>,
    /// For each path, the secret that each placeholder restores there.
    rights: BTreeMap<String, BTreeMap<Bytes, Bytes>>,
    secrets: Vec<Bytes>,
    /// The secret that each placeholder was first seen to stand for.
    meanings: BTreeMap<Bytes, Bytes>,
    steps: Vec<String>,
}

/// Runs one sequence on an empty project, and says what went wrong in it.
pub fn run(driver: &mut dyn Driver, seed: u64, steps: usize) -> Result<(), String> {
    let (views, rights) = (BTreeMap::new(), BTreeMap::new());
    let mut model = Model {
        driver,
        rng: Rng::with_seed(seed),
        dir: DIRS[0],
        views,
        rights,
        secrets: Vec::new(),
        meanings: BTreeMap::new(),
        steps: Vec::new(),
    };
    let result = model.begin().and_then(|()| (0..steps).try_for_each(|_| model.step().and_then(|()| model.check())));
    result.map_err(|fault| format!("seed {seed}: {fault}\nafter:\n  {}", model.steps.join("\n  ")))
}

impl Model<'_> {
    fn begin(&mut self) -> Result<(), String> {
        fs::create_dir(self.driver.real().join(self.dir)).unwrap();
        for path in ["app.yml".to_owned(), format!("{}/app.yml", self.dir)] {
            let content = [
                b"# settings\n".to_vec(),
                self.new_secret(),
                b"port: 1\n".to_vec(),
                self.new_secret(),
                self.new_secret(),
                self.new_secret(),
            ]
            .concat();
            fs::write(self.driver.real().join(&path), content).unwrap();
            self.views.insert(path, Vec::new());
        }
        self.driver.restart(false);
        self.views.clone().keys().try_for_each(|path| self.look_again(path))
    }

    /// A line with a strong or a weak secret that is like no other. The weak ones have one length and one name.
    fn new_secret(&mut self) -> Bytes {
        let index = self.secrets.len();
        let (key, secret) = match index % 2 {
            0 => ("token", format!("{}_{}7", "ghp", (0..35).map(|_| self.rng.alphanumeric()).collect::<String>())),
            _ => (
                "password",
                format!(
                    "{}{index:02}",
                    (0..4).map(|_| ["ka", "lo", "mi", "ru", "ze", "vu"][self.rng.usize(..6)]).collect::<String>()
                ),
            ),
        };
        self.secrets.push(secret.clone().into());
        format!("db{index}:\n  {key}: {secret}\n").into()
    }

    fn any_path(&mut self) -> String {
        let name = NAMES[self.rng.usize(..NAMES.len())];
        if self.rng.u8(..3) == 0 { format!("{}/{name}", self.dir) } else { name.into() }
    }

    fn existing(&mut self) -> Option<String> {
        self.rng.choice(self.views.keys()).cloned()
    }

    /// Text to write: noise, or a piece of what the agent can read, which may hold or cut placeholders.
    fn text(&mut self) -> Bytes {
        let source = self.existing().map(|path| self.views[&path].clone()).unwrap_or_default();
        let start = self.rng.usize(..=source.len());
        match self.rng.u8(..4) {
            0 => source,
            1 => source[start..self.rng.usize(start..=source.len())].to_vec(),
            2 => vec![b'.'; self.rng.usize(1..700)],
            _ => (0..self.rng.usize(1..20)).map(|_| b"AB \n#"[self.rng.usize(..5)]).collect(),
        }
    }

    fn write(&mut self, path: &str, offset: usize, data: &[u8]) {
        let piece = if data.len() < 200 && self.rng.u8(..4) == 0 { 1 } else { self.rng.usize(16..2000) };
        self.steps.push(format!("write {path} at {offset}, {piece} a call: {:?}", data.as_bstr()));
        self.driver.write(path, offset, &mut data.chunks(piece));
        let view = self.views.get_mut(path).unwrap();
        if !data.is_empty() {
            view.resize(view.len().max(offset + data.len()), 0);
            view[offset..offset + data.len()].copy_from_slice(data);
        }
    }

    /// The agent is about to change `path`, so the path may restore the placeholders that it shows.
    fn touch(&mut self, path: &str) {
        let shown = self.shown(path);
        self.rights.entry(path.into()).or_default().extend(shown);
    }

    /// Each placeholder that stands for a secret in the file now.
    fn shown(&self, path: &str) -> Vec<(Bytes, Bytes)> {
        let (Some(view), Ok(real)) = (self.views.get(path), fs::read(self.driver.real().join(path))) else {
            return Vec::new();
        };
        let places = self.secrets.iter().flat_map(|secret| real.find_iter(secret).map(move |at| (at, secret)));
        places.filter_map(|(at, secret)| Some((view.get(at..at + secret.len())?.to_vec(), secret.clone()))).collect()
    }

    fn step(&mut self) -> Result<(), String> {
        let (other, choice) = (self.any_path(), self.rng.u8(..24));
        let Some(path) = self.existing().filter(|_| choice > 2) else {
            let text = self.text();
            self.steps.push(format!("create {other}"));
            self.touch(&other);
            self.driver.create(&other);
            self.views.insert(other.clone(), Vec::new());
            self.write(&other, 0, &text);
            return Ok(());
        };
        let size = self.views[&path].len();
        let place = self.rng.usize(..size + 20);
        match choice {
            3..=8 => {
                let text = self.text();
                if !text.is_empty() {
                    self.touch(&path);
                    self.write(&path, place, &text);
                }
            }
            9 | 10 => {
                self.steps.push(format!("resize {path} to {place}"));
                self.touch(&path);
                self.driver.resize(&path, place);
                self.views.get_mut(&path).unwrap().resize(place, 0);
            }
            11 => {
                let length = self.rng.usize(1..30);
                self.steps.push(format!("punch {path} at {place} for {length}"));
                self.touch(&path);
                self.driver.punch(&path, place, length);
                self.views.get_mut(&path).unwrap()[place.min(size)..size.min(place + length)].fill(0);
            }
            12 => {
                self.steps.push(format!("unlink {path}"));
                self.touch(&path);
                self.driver.unlink(&path);
                self.views.remove(&path);
            }
            13 | 14 if other != path => {
                self.steps.push(format!("rename {path} to {other}"));
                self.touch(&other);
                self.touch(&path);
                self.driver.rename(&path, &other);
                self.moved(&path, &other);
            }
            15 => self.rename_dir(),
            16 | 17 => return self.edit_outside(&path),
            20..=22 => return self.save_stale_copy(&path),
            23 => return self.race(&path),
            _ => {
                let crash = choice == 19;
                self.steps.push(if crash { "crash" } else { "remount" }.into());
                self.driver.restart(crash);
                if crash {
                    return self.views.clone().keys().try_for_each(|path| self.look_again(path));
                }
            }
        }
        Ok(())
    }

    fn moved(&mut self, from: &str, to: &str) {
        let carried = self.rights.get(from).cloned().unwrap_or_default();
        self.rights.entry(to.into()).or_default().extend(carried);
        if let Some(view) = self.views.remove(from) {
            self.views.insert(to.into(), view);
        }
    }

    fn rename_dir(&mut self) {
        let (from, to) = (self.dir, if self.dir == DIRS[0] { DIRS[1] } else { DIRS[0] });
        self.steps.push(format!("rename {from} to {to}"));
        for name in NAMES {
            let (old, new) = (format!("{from}/{name}"), format!("{to}/{name}"));
            self.touch(&old);
            self.moved(&old, &new);
        }
        self.driver.rename(from, to);
        self.dir = to;
    }

    fn edit_outside(&mut self, path: &str) -> Result<(), String> {
        let real = fs::read(self.driver.real().join(path)).unwrap();
        let line = if path.ends_with(".yml") && !real.contains(&0) && self.rng.bool() {
            self.new_secret()
        } else {
            b"# by the user\n".to_vec()
        };
        self.steps.push(format!("outside: put {:?} first in {path}", line.as_bstr()));
        self.save_outside(path, &[line, real].concat());
        self.look_again(path)
    }

    /// The file's real lines in another order, or `None` if moving them could join a secret to other text.
    fn reordered(&mut self, path: &str) -> Option<Bytes> {
        let real = fs::read(self.driver.real().join(path)).unwrap();
        let mut lines: Vec<&[u8]> = real.lines_with_terminator().collect();
        self.rng.shuffle(&mut lines);
        (path.ends_with(".yml") && real.ends_with(b"\n") && !real.contains(&0)).then(|| lines.concat())
    }

    /// The user reorders the file after the agent has read it, and the agent then saves what it read.
    fn save_stale_copy(&mut self, path: &str) -> Result<(), String> {
        let Some(reordered) = self.reordered(path) else { return Ok(()) };
        self.steps.push(format!("outside: reorder {path} to {:?}", reordered.as_bstr()));
        let read = self.views[path].clone();
        self.touch(path);
        self.save_outside(path, &reordered);
        self.look_again(path)?;
        self.save(path, &read);
        Ok(())
    }

    /// The user keeps rewriting the file in place while the agent appends to it. The agent then saves what it read before.
    fn race(&mut self, path: &str) -> Result<(), String> {
        self.steps.push(format!("append to {path} while it is rewritten outside"));
        let (target, read) = (self.driver.real().join(path), self.views[path].clone());
        let real = fs::read(&target).unwrap();
        let (shifted, done) = ([b"# by the user\n", &real[..]].concat(), AtomicBool::new(false));
        self.touch(path);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let file = fs::File::options().write(true).open(&target).unwrap();
                for content in [&shifted, &real].into_iter().cycle().take_while(|_| !done.load(Ordering::Relaxed)) {
                    file.set_len(0).and_then(|()| file.write_all_at(content, 0)).unwrap();
                    std::thread::sleep(Duration::from_micros(50));
                }
            });
            let _stop = Stop(&done);
            (0..3).for_each(|_| self.driver.append(path, b"\n"));
        });
        self.save_outside(path, &real);
        self.look_again(path)?;
        self.save(path, &read);
        Ok(())
    }

    fn save(&mut self, path: &str, content: &[u8]) {
        self.touch(path);
        self.driver.create(path);
        self.views.insert(path.into(), Vec::new());
        self.write(path, 0, content);
    }

    fn save_outside(&mut self, path: &str, content: &[u8]) {
        let (target, draft) = (self.driver.real().join(path), self.driver.real().with_file_name("draft"));
        if self.rng.bool() {
            fs::write(&draft, content).and_then(|()| fs::rename(&draft, &target)).unwrap();
        } else {
            fs::write(target, content).unwrap();
        }
    }

    /// Learns the placeholders after a new scan. That may also mask the agent's own text where it now looks like a
    /// password, which the model cannot foresee; the user then turns that text into empty lines.
    fn look_again(&mut self, path: &str) -> Result<(), String> {
        for _ in 0..50 {
            let (view, real) = (self.driver.read(path), fs::read(self.driver.real().join(path)).unwrap());
            self.check_unreadable(path, &view)?;
            if view.len() != real.len() {
                return Err(format!("{path} has another length in the view"));
            }
            let mut secret_at = vec![None; real.len()];
            for secret in &self.secrets {
                real.find_iter(secret).for_each(|start| secret_at[start..start + secret.len()].fill(Some(start)));
            }
            let mut tidy = Vec::new();
            for (at, &byte) in real.iter().enumerate() {
                let byte = if secret_at[at].is_none() && view[at] != byte { b'\n' } else { byte };
                if at > 0
                    && secret_at[at - 1] != secret_at[at]
                    && !byte.is_ascii_whitespace()
                    && !tidy.last().is_some_and(u8::is_ascii_whitespace)
                {
                    tidy.push(b'\n');
                }
                tidy.push(byte);
            }
            if tidy == real {
                self.views.insert(path.into(), view);
                return Ok(());
            }
            self.steps.push(format!("outside: tidy {path}"));
            self.save_outside(path, &tidy);
        }
        Err(format!("{path} never comes to rest"))
    }

    fn check_unreadable(&self, path: &str, view: &[u8]) -> Result<(), String> {
        let mut pieces =
            self.secrets.iter().flat_map(|secret| secret.strip_prefix(b"ghp_").unwrap_or(secret).windows(6));
        pieces
            .find(|piece| view.contains_str(piece))
            .map_or(Ok(()), |piece| Err(format!("leak: {path} shows {:?}", piece.as_bstr())))
    }

    fn check(&mut self) -> Result<(), String> {
        let mut everywhere = fs::read(self.driver.journal()).unwrap_or_default();
        for (path, expected) in self.views.clone() {
            let (view, real) = (self.driver.read(&path), fs::read(self.driver.real().join(Path::new(&path))).unwrap());
            self.check_unreadable(&path, &view)?;
            if view != expected {
                return Err(format!("view: {path} holds\n{:?}\nand not\n{:?}", view.as_bstr(), expected.as_bstr()));
            }
            for (placeholder, secret) in self.shown(&path) {
                if *self.meanings.entry(placeholder.clone()).or_insert(secret.clone()) != secret {
                    return Err(format!("meaning: {:?} in {path} has stood for another value", placeholder.as_bstr()));
                }
            }
            let mut rights = self.rights.get(&path).cloned().unwrap_or_default();
            rights.extend(self.shown(&path));
            let restored = rights.iter().fold(view, |bytes, (placeholder, secret)| bytes.replace(placeholder, secret));
            if real != restored {
                return Err(format!("real: {path} holds\n{:?}\nand not\n{:?}", real.as_bstr(), restored.as_bstr()));
            }
            everywhere.extend(real);
        }
        let lost = self
            .secrets
            .iter()
            .find(|secret| !everywhere.contains_str(secret) && !everywhere.contains_str(hex::encode(secret)));
        lost.map_or(Ok(()), |secret| Err(format!("lost: {:?}", secret.as_bstr())))
    }
}
