//! Measures the engine on one core. `benches/detect/run.sh` installs a corpus and runs this.
//!
//! `cargo bench --bench detect -- [DIR…] [EXAMPLES.jsonl…] [--list]`

// The engine is private to the crate, so its source files are compiled into this benchmark directly.
#[allow(dead_code, unused_imports)]
#[path = "../../src/detect/mod.rs"]
mod detect;
#[allow(dead_code)]
#[path = "../../src/secret.rs"]
mod secret;

use std::collections::BTreeMap;
use std::hint::black_box;
use std::path::{Path, PathBuf};

use base64::Engine as _;
use bstr::ByteSlice;
use detect::{Engine, Stream};
use secret::Secret;

const GIB: usize = 1 << 30;

/// Returns the CPU time of this thread, which the load of other processes does not add to.
fn cpu_seconds() -> f64 {
    // Yielding brings the kernel's count up to date.
    std::thread::yield_now();
    let counts = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap();
    counts.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
}

/// Returns the speed of the fastest of `runs` runs, in gigabytes a second.
fn speed(bytes: usize, runs: usize, mut work: impl FnMut()) -> f64 {
    let mut timed = || {
        let start = cpu_seconds();
        work();
        cpu_seconds() - start
    };
    bytes as f64 / 1e9 / (0..runs).map(|_| timed()).fold(f64::MAX, f64::min)
}

/// The files below `dir`, each with its path from there. Nested `node_modules` is renamed, so that every rule runs.
fn files(dir: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let walk = ignore::WalkBuilder::new(dir).standard_filters(false).build().flatten();
    let file = |entry: ignore::DirEntry| {
        let path = entry.path().strip_prefix(dir).ok()?.to_str()?.replace("node_modules", "nested");
        let path = path.replace("vendor/", "vendored/");
        Some((path.into(), std::fs::read(entry.path()).ok()?))
    };
    walk.filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file())).filter_map(file).collect()
}

fn corpus(engine: &Engine, dir: &Path, list: bool) {
    let mut files = files(dir);
    files.retain(|(_, bytes)| list || !bytes[..bytes.len().min(8192)].contains(&0));
    let size: usize = files.iter().map(|(_, bytes)| bytes.len()).sum();
    let mut by_rule = BTreeMap::new();
    for (path, bytes) in &files {
        for span in engine.scan(path, bytes) {
            let (start, end) = (span.start as usize, span.end() as usize);
            if list {
                let before = bytes[start.saturating_sub(50)..start].rsplit_str("\n").next().unwrap_or_default().trim();
                let value = &bytes[start..end.min(start + 60)];
                println!("{}\t{}\t{:?}\t{:?}", span.rule, path.display(), before.as_bstr(), value.as_bstr());
            }
            *by_rule.entry(span.rule).or_insert(0) += 1;
        }
    }
    if list {
        return println!("{}: masked spans: {by_rule:?}", dir.display());
    }
    let scan =
        |files: &[(PathBuf, Vec<u8>)]| files.iter().for_each(|(path, bytes)| _ = black_box(engine.scan(path, bytes)));
    let all = speed(size, 5, || scan(&files));
    let search = regex::bytes::Regex::new("(?-u)[A-Za-z0-9]{64}").unwrap();
    let plain = speed(size, 2, || files.iter().for_each(|(_, bytes)| _ = black_box(search.find_iter(bytes).count())));
    println!(
        "{}: {} files, {} MB, {all:.2} GB/s ({:.1} times one plain regex)",
        dir.display(),
        files.len(),
        size / 1_000_000,
        all / plain
    );
    files.retain(|(path, _)| detect::Kind::of(path) == detect::Kind::of(Path::new("a.rs")));
    let size: usize = files.iter().map(|(_, bytes)| bytes.len()).sum();
    println!("  source code: {} MB, {:.2} GB/s", size / 1_000_000, speed(size, 5, || scan(&files)));
    files.retain(|(_, bytes)| (2000..10_000).contains(&bytes.len()));
    let size: usize = files.iter().map(|(_, bytes)| bytes.len()).sum();
    let small = speed(size, 5, || scan(&files));
    println!(
        "  source files of 2 to 10 KB: {small:.2} GB/s, {:.1} µs each",
        size as f64 / small / 1e3 / files.len() as f64
    );
    println!("  masked spans: {by_rule:?}");
}

fn shapes(engine: &Engine) {
    let mut noise = vec![0; 3 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let repeated = |text: &str| text.repeat((1 << 20) / text.len()).into_bytes();
    let shapes = [
        ("one line of words", repeated("let total = items.map(price).sum(); "), GIB),
        ("pure base64", base64::prelude::BASE64_STANDARD.encode(&noise).into_bytes(), GIB),
        ("random bytes", noise, GIB),
        ("key=key=…", repeated("key="), GIB / 64),
        ("-eyJ-eyJ…", repeated("-eyJ"), GIB / 64),
        ("://a:://a:…", repeated("://a:"), GIB / 64),
        ("curl curl …", repeated("curl "), GIB / 64),
        ("key headers", repeated("-----BEGIN PRIVATE KEY-----\n"), GIB / 64),
        ("keys: [keys: […", repeated("keys: ["), GIB / 64),
        ("sensitive: true …", repeated("sensitive: true\n"), GIB / 64),
        ("name=token name=…", repeated("name=token, "), GIB / 64),
        ("%3D%3D…", repeated("%3D"), GIB / 64),
        ("Secret, data: …", repeated("kind: Secret\ndata:\n"), GIB / 64),
    ];
    for (name, chunk, size) in shapes {
        let [small, large] = [size / 16, size].map(|size| {
            let count = size.div_ceil(chunk.len());
            speed(count * chunk.len(), 1, || {
                let mut scanner = engine.scanner(Path::new("big.txt"));
                (0..count).for_each(|_| scanner.feed(&chunk));
                black_box(scanner.finish());
            })
        });
        println!("{name}: {small:.3} GB/s at {} MiB, {large:.3} GB/s at {} MiB", size >> 24, size >> 20);
    }
    let log = repeated("2026-01-01T10:00:00Z INFO request served path=/api/items status=200 ms=12\n");
    let filter = speed(64 * log.len(), 3, || {
        let (mut stream, mut out) = (Stream::new(engine, &[]), Vec::new());
        for chunk in (0..64).flat_map(|_| log.chunks(64 << 10)) {
            out.clear();
            stream.push(chunk, &mut out);
        }
    });
    println!("a log through the filter: {filter:.2} GB/s");
}

#[derive(serde::Deserialize)]
struct Example {
    source: String,
    rule: String,
    positive: bool,
    #[serde(default)]
    path: String,
    text: String,
}

/// Each line of `file` is an `Example`. It counts as found if anything in it is masked.
fn examples(engine: &Engine, file: &Path, list: bool) {
    let mut tally: BTreeMap<_, BTreeMap<String, (u32, u32)>> = BTreeMap::new();
    for line in std::fs::read_to_string(file).unwrap().lines() {
        let example: Example = serde_json::from_str(line).unwrap();
        let found = !engine.scan(Path::new(&example.path), example.text.as_bytes()).is_empty();
        if list && found != example.positive {
            println!(
                "{}\t{}\t{:.200}",
                if found { "masked" } else { "missed" },
                example.rule,
                format!("{:?}", example.text)
            );
        }
        let counts = tally.entry((example.source, example.positive)).or_default().entry(example.rule).or_default();
        *counts = (counts.0 + u32::from(found), counts.1 + 1);
    }
    for ((source, positive), rules) in tally {
        let (found, all) = rules.values().fold((0, 0), |sum, counts| (sum.0 + counts.0, sum.1 + counts.1));
        let mean =
            rules.values().map(|&(found, all)| f64::from(found) / f64::from(all)).sum::<f64>() / rules.len() as f64;
        let (what, share) = (if positive { "positives" } else { "negatives" }, f64::from(found) / f64::from(all));
        println!(
            "{source}: masked {found} of {all} {what} ({:.1}%; mean of {} rules {:.1}%)",
            share * 100.0,
            rules.len(),
            mean * 100.0
        );
    }
}

fn main() {
    let mut rng = fastrand::Rng::with_seed(2);
    let mut value = || (0..40).map(|_| rng.alphanumeric()).collect::<String>();
    let known: Vec<_> = (0..20).map(|_| Secret::new(value())).collect();
    let first = format!("port: 3000\ntoken: ghp_{}\n", value()).repeat(100);
    let start = cpu_seconds();
    let engine = Engine::new([7; 32], &[], &[]).with_known(&known);
    assert_eq!(engine.scan(Path::new("app.yml"), first.as_bytes()).len(), 100);
    println!("start-up with 20 known values and a first scan: {:.1} ms", (cpu_seconds() - start) * 1e3);

    let list = std::env::args().any(|arg| arg == "--list");
    let paths: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with("--")).map(PathBuf::from).collect();
    for path in &paths {
        if path.is_dir() { corpus(&engine, path, list) } else { examples(&engine, path, list) }
    }
    if paths.is_empty() {
        shapes(&engine);
    }
}
