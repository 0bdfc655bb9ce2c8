//! The shared fixture: a small project with fake secrets, in namespaces of its own.
#![allow(dead_code, reason = "each test binary uses a part of it")]

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

const SCRATCH: &str = "VEILFS_TEST_SCRATCH";
const REAL_ROOT: &str = "VEILFS_TEST_REAL_ROOT";
const TIME_LIMIT_SECONDS: &str = "120";
/// Set for a long run of the stress test.
const STRESS: &str = "VEILFS_STRESS";
const STRESS_TIME_LIMIT_SECONDS: &str = "3600";
const NOBODY: u32 = 65534;

/// `length` letters and digits that look random, the same for the same `seed`.
pub fn noise(seed: u64, length: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..length).map(|index| if index % 7 == 3 { rng.digit(10) } else { rng.alphanumeric() }).collect()
}

/// The fake key in `.env`.
pub fn env_key() -> String {
    ["sk", "live", &noise(1, 32)].join("_")
}

/// The fake token in `app.yml`.
pub fn token() -> String {
    ["ghp", &noise(2, 36)].join("_")
}

/// The content of the hidden `conf/prod/key`.
pub fn hidden_value() -> String {
    noise(3, 40)
}

pub fn app_yml() -> String {
    format!("# the shop's settings\nname: shop\ntoken: {} # rotate yearly\nport: 3000\n", token())
}

#[track_caller]
pub fn assert_no_secret(bytes: impl AsRef<[u8]>) {
    let text = String::from_utf8_lossy(bytes.as_ref());
    for secret in [env_key(), token(), hidden_value()] {
        assert!(!text.contains(&secret[secret.len() - 16..]), "a secret leaked:\n{text}");
    }
}

/// Waits for something that happens in the background.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Whether the tests were started by root, who can switch users and make device nodes.
pub fn started_by_root() -> bool {
    std::env::var_os(REAL_ROOT).is_some()
}

/// Runs the calling test again in new mount, PID and network namespaces, with a fake home and environment and a
/// time limit. When it ends, so do its processes and its mounts.
pub fn isolated(test: impl FnOnce(&mut Shop)) {
    if let Some(scratch) = std::env::var_os(SCRATCH) {
        test(&mut Shop::create(scratch.into()));
        return;
    }
    let scratch = tempfile::Builder::new().prefix("veilfs-test-").tempdir().unwrap();
    let dir = scratch.path().canonicalize().unwrap();
    fs::set_permissions(&dir, fs::Permissions::from_mode(0o755)).unwrap();
    let stress = std::env::var_os(STRESS);
    let limit = if stress.is_some() { STRESS_TIME_LIMIT_SECONDS } else { TIME_LIMIT_SECONDS };
    let mut command = Command::new("timeout");
    command.env_clear().args(["--signal=KILL", limit, "unshare"]);
    command.envs(stress.map(|size| (STRESS, size)));
    if rustix::process::geteuid().is_root() {
        command.env(REAL_ROOT, "1");
    } else {
        command.arg("--map-root-user");
    }
    let output = command
        .args(["--mount", "--net", "--pid", "--kill-child", "--mount-proc"])
        // The shell stays as the namespace's first process, to reap orphans.
        .args(["sh", "-c", "ip link set lo up && \"$@\"; exit $?", "sh"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--include-ignored", "--nocapture"])
        .env(SCRATCH, &dir)
        .env("HOME", dir.join("home"))
        .env("LANG", "C.UTF-8")
        .env("PATH", format!("{}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", dir.display()))
        .stdin(Stdio::null())
        .output()
        .expect("the tests need timeout and unshare");
    let _ = Command::new("chmod").args(["-R", "u+rwX"]).arg(&dir).output();
    let ran = Ran::from(output);
    assert!(ran.code == 0 && ran.out.contains("1 passed"), "{ran}");
}

/// What a command did.
pub struct Ran {
    /// The exit code, or -1 after a signal.
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    /// Standard output, once the command is known to have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self}");
        self.out
    }

    /// Asserts that the command failed and said `reason`.
    #[track_caller]
    pub fn fails_with(self, reason: &str) -> Self {
        assert!(self.code != 0 && self.err.contains(reason), "expected a failure with {reason:?}: {self}");
        self
    }
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap_or(-1), out: text(&output.stdout), err: text(&output.stderr) }
    }
}

impl std::fmt::Display for Ran {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "exit code {}\n--- stdout\n{}\n--- stderr\n{}", self.code, self.out, self.err)
    }
}

/// A project whose `.env` holds a key, whose `app.yml` holds a token, and whose `conf/prod/` is hidden.
pub struct Shop {
    /// The scratch directory that holds the three below.
    pub dir: PathBuf,
    pub home: PathBuf,
    pub real: PathBuf,
    pub view: PathBuf,
    user: Option<u32>,
}

impl Shop {
    fn create(dir: PathBuf) -> Self {
        let shop = Self { home: dir.join("home"), real: dir.join("shop"), view: dir.join("safe"), dir, user: None };
        for made in [&shop.home, &shop.view, &shop.dir.join("bin")] {
            fs::create_dir(made).unwrap();
        }
        // A bind mount, since an ordinary user may be unable to reach the build directory.
        let program = shop.dir.join("bin/veilfs");
        fs::write(&program, "").unwrap();
        rustix::mount::mount_bind(env!("CARGO_BIN_EXE_veilfs"), &program).unwrap();
        fs::write(
            shop.home.join(".gitconfig"),
            "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n",
        )
        .unwrap();
        shop.write(".env", format!("STRIPE_KEY={}\nDEBUG=false\n", env_key()));
        shop.write(".env.example", "STRIPE_KEY=\nDEBUG=true\n");
        shop.write("app.yml", app_yml());
        shop.write("conf/prod/key", hidden_value());
        shop.write("conf/dev.txt", "dev\n");
        shop.write("README.md", "# Shop\n");
        shop.write("veilfs.toml", "[paths]\nhide = [\"/conf/prod/\"]\n");
        shop
    }

    /// Makes the project a git repository with everything committed, `.env` included.
    pub fn commit_all(&self) {
        self.outside("git init -q && git add -A && git commit -qm 'Open the shop'").ok();
    }

    /// From here on, commands run as a user with no privileges, who owns the scratch directory.
    /// When the tests were not started by root, that is the user who started them, with every capability dropped.
    pub fn become_ordinary_user(&mut self) {
        if !started_by_root() {
            self.user = Some(0);
            return;
        }
        // A private device node, since the machine's own may be root's alone.
        self.shell(
            &self.dir,
            "mkdir dev && mount -t tmpfs none dev && mknod -m 666 dev/fuse c 10 229 && mount --bind dev/fuse /dev/fuse",
        )
        .ok();
        self.shell(&self.dir, &format!("chown {NOBODY}:{NOBODY} . && chown -hR {NOBODY}:{NOBODY} home shop safe")).ok();
        self.user = Some(NOBODY);
    }

    /// Lets the test change these directories of the system, such as /etc, for itself alone.
    pub fn own_system(&self, dirs: &[&str]) {
        for dir in dirs {
            let script = format!(
                "mkdir -p layers{dir}; cd layers{dir}; mount -t tmpfs none .; cd $PWD; mkdir upper work
                mount -t overlay -o lowerdir={dir},upperdir=upper,workdir=work none {dir}"
            );
            self.shell(&self.dir, &script).ok();
        }
    }

    /// Covers a part of /proc, as a container does. Any other mount of it that is whole would lift the restriction.
    pub fn mask_proc(&self) {
        self.outside(
            "findmnt -lnt proc -o TARGET | while read -r at; do mount --bind /dev/null \"$at/uptime\" || true; done",
        )
        .ok();
    }

    /// Writes a file in the real project, with its directories.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.real.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    #[track_caller]
    pub fn read_real(&self, path: &str) -> String {
        fs::read_to_string(self.real.join(path)).unwrap()
    }

    #[track_caller]
    pub fn read_view(&self, path: &str) -> String {
        fs::read_to_string(self.view.join(path)).unwrap()
    }

    /// A command that starts in the real project, as the current user.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = match self.user {
            Some(0) => {
                let mut command = Command::new("unshare");
                command.args(["--map-user=1000", "--map-group=1000"]).arg(program);
                command
            }
            _ => Command::new(program),
        };
        if self.user == Some(NOBODY) {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(&self.real);
        command
    }

    /// Runs veilfs in the real project.
    pub fn veilfs(&self, args: &[&str]) -> Ran {
        Ran::of(self.command("veilfs").args(args))
    }

    pub fn shell(&self, dir: &Path, script: &str) -> Ran {
        Ran::of(self.command("bash").args(["-ec", &format!("cd \"$0\"\n{script}")]).arg(dir))
    }

    /// Runs a script in the real project, as the user would.
    pub fn outside(&self, script: &str) -> Ran {
        self.shell(&self.real, script)
    }

    /// Runs a script in the mounted view, as the agent would.
    pub fn inside(&self, script: &str) -> Ran {
        self.shell(&self.view, script)
    }

    #[track_caller]
    pub fn mount(&self) {
        self.mount_with(&[]);
    }

    #[track_caller]
    pub fn mount_with(&self, flags: &[&str]) {
        Ran::of(self.command("veilfs").args(["mount", "--background"]).args(flags).arg(&self.real).arg(&self.view))
            .ok();
    }

    #[track_caller]
    pub fn unmount(&self) {
        Ran::of(self.command("veilfs").arg("unmount").arg(&self.view)).ok();
    }

    #[track_caller]
    pub fn remount(&self) {
        self.unmount();
        self.mount();
    }

    /// The project's state directory, once a command has made it.
    #[track_caller]
    pub fn state(&self) -> PathBuf {
        let states = fs::read_dir(self.home.join(".local/state/veilfs")).unwrap().map(|entry| entry.unwrap().path());
        states.into_iter().find(|dir| dir.file_name().unwrap().to_string_lossy().starts_with("shop-")).unwrap()
    }

    /// How many things veilfs keeps beside its list of the running views, which is empty when none runs.
    pub fn states(&self) -> usize {
        let all = std::fs::read_dir(self.home.join(".local/state/veilfs")).unwrap().map(|entry| entry.unwrap().path());
        all.filter(|path| !path.ends_with("running") || path.read_dir().unwrap().next().is_some()).count()
    }

    /// The events in the default audit log.
    pub fn events(&self) -> Vec<serde_json::Value> {
        let log = fs::read_to_string(self.state().join("audit.jsonl")).unwrap_or_default();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// Waits for an event with this action and path, and returns it.
    #[track_caller]
    pub fn expect_event(&self, action: &str, path: &str) -> serde_json::Value {
        let find = || self.events().into_iter().find(|event| event["action"] == action && event["path"] == path);
        eventually(&format!("the log has a {action} event for {path}"), || find().is_some());
        find().unwrap()
    }
}
