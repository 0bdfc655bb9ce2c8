//! A program does not pass as one that it is not.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::common::{Ran, Shop, isolated};
use crate::{agent, assert_refused, executable, install, sandboxed};

const LIST: &str = "commands.allow = ['^git (status|version)', '^cp ', '^ln ', '^mv ', '^mkdir ', '^build test']";
const NOT_INSTALLED: &str = "not an installed one";

#[test]
fn a_copy_or_a_link_does_not_pass_under_an_allowed_name() {
    isolated(|shop| {
        shop.write("status", "ran\n");
        for dir in [".", "/tmp", "$HOME", "/dev/shm"] {
            assert_refused(shop, LIST, &format!("cp /bin/cat {dir}/git; {dir}/git status"), NOT_INSTALLED);
        }
        assert_refused(shop, LIST, "cp /bin/cat /tmp/git; PATH=/tmp; git status", NOT_INSTALLED);
        assert_refused(shop, LIST, "cp /bin/cat /tmp/sh; /tmp/sh status", NOT_INSTALLED);
        assert_refused(shop, LIST, "ln -s /bin/cat /tmp/git; /tmp/git status", "cat under another name");
        assert_refused(shop, "commands.allow = ['.*']", "cp /bin/cat git; ./git status", NOT_INSTALLED);
    });
}

#[test]
fn a_changed_argv0_passes_neither_way() {
    isolated(|shop| {
        shop.write("status", "ran\n");
        assert_refused(shop, LIST, "exec -a git cat status", "cat under another name");
        assert_refused(shop, LIST, "exec -a sh cat status", "cat under another name");
        // git would act as `git help`.
        assert_refused(shop, LIST, "exec -a git-help git status", "git");
        assert_eq!(agent(shop, LIST, "exec -a -anything bash -c 'echo $0'").ok(), "-anything\n");
    });
}

#[test]
fn a_script_that_the_agent_could_write_or_swap_is_not_freed() {
    isolated(|shop| {
        let script = "#!/bin/sh\ncat README.md\n";
        let installed = install(shop, "build", script);
        executable(shop.real.join("build"), script);
        assert_refused(shop, LIST, "./build test", "`cat README.md`");
        assert_refused(shop, LIST, "$PWD/build test", "`cat README.md`");
        let linked = format!("ln -s {} /tmp/build; /tmp/build test", installed.display());
        assert_refused(shop, LIST, &linked, "`cat README.md`");
        let through_proc = format!("cd {}; /proc/self/cwd/build test", installed.parent().unwrap().display());
        assert_refused(shop, LIST, &through_proc, "`cat README.md`");
    });
}

#[test]
fn the_dynamic_loader_is_not_a_command() {
    isolated(|shop| {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let loader = maps.split_whitespace().find(|word| word.contains("/ld-")).unwrap();
        let script = format!("{loader} /bin/cat README.md");
        assert_refused(shop, "commands.allow = ['.*']", &script, "dynamic loader");
        assert_refused(shop, LIST, &format!("exec -a git {script}"), "dynamic loader");
    });
}

#[test]
fn variables_that_load_code_are_refused_until_the_policy_permits_them() {
    isolated(|shop| {
        install(shop, "build", "#!/bin/bash\necho built\n");
        for (setting, command) in [
            ("LD_PRELOAD=./x.so", "git version"),
            ("LD_PRELOAD=./x.so", "sh -c :"),
            ("LD_LIBRARY_PATH=.", "git version"),
            ("GIT_EXTERNAL_DIFF=./x", "git version"),
            ("NODE_OPTIONS=--require=./x", "build test"),
            ("BASH_ENV=./x", "build test"),
            ("PATH=/tmp:$PATH", "build test"),
        ] {
            let name = setting.split('=').next().unwrap();
            assert_refused(shop, LIST, &format!("{setting} {command}"), &format!("{name} was changed"));
        }
        assert_eq!(agent(shop, LIST, "GIT_PAGER=cat CI=1 PATH=/usr/lib:/none:$PATH build test").ok(), "built\n");
        let permitted = format!("{LIST}\ncommands.env = ['NODE_OPTIONS']");
        assert_eq!(agent(shop, &permitted, "NODE_OPTIONS=--no-warnings build test").ok(), "built\n");
    });
}

#[test]
fn an_allowed_command_runs_without_the_helpers_that_agents_put_on_the_path() {
    isolated(|shop| {
        install(shop, "where", "#!/bin/sh\nuname; echo \"$A:$PATH:$Z\"\n");
        let policy = "commands.allow = ['^where$', '^mkdir ', '^chmod ']";
        let script = "mkdir -p ~/.pi/bin; echo 'echo own' > ~/.pi/bin/uname; chmod +x ~/.pi/bin/uname
                      echo Linux; echo \"a:$PATH:z\"; A=a PATH=~/.pi/bin:$PATH:~/.codex/tmp Z=z where";
        let out = agent(shop, policy, script).ok();
        let (expected, seen) = out.split_at(out.len() / 2);
        assert_eq!(seen, expected);
        assert!(agent(shop, &format!("{policy}\ncommands.env = ['PATH']"), script).ok().contains("\nown\n"));
    });
}

#[test]
fn a_user_namespace_of_the_agents_own_runs_nothing() {
    isolated(|shop| {
        let policy = format!("{LIST}\ncommands.supervised = ['^unshare ']");
        assert_refused(shop, &policy, "unshare --user git version", "user namespace");
    });
}

#[test]
fn a_shell_cannot_write_to_a_processs_memory() {
    isolated(|shop| {
        agent(shop, LIST, "exec 3<> /proc/$$/mem").fails_with("Read-only file system");
    });
}

/// Set when this test program is itself the agent.
const AS_AGENT: &str = "AS_AGENT";

/// Runs the calling test again as the agent, for what a shell cannot do.
fn as_agent(shop: &Shop) -> Ran {
    let program = install(shop, "tests", "");
    rustix::mount::mount_bind(std::env::current_exe().unwrap(), &program).unwrap();
    let test = std::thread::current().name().unwrap().to_owned();
    Ran::of(sandboxed(shop, LIST).args(["env", &format!("{AS_AGENT}=1")]).arg(program).args(["--exact", &test]))
}

#[test]
fn a_program_in_memory_does_not_pass() {
    if std::env::var_os(AS_AGENT).is_some() {
        let mut memory = File::from(rustix::fs::memfd_create("git", rustix::fs::MemfdFlags::empty()).unwrap());
        std::io::copy(&mut File::open("/bin/cat").unwrap(), &mut memory).unwrap();
        let cause = Command::new(format!("/proc/self/fd/{}", memory.as_raw_fd())).arg0("git").arg("status").exec();
        panic!("{cause}");
    }
    isolated(|shop| assert_eq!(as_agent(shop).fails_with(NOT_INSTALLED).code, 126));
}

#[test]
fn every_thread_is_judged_when_it_spawns_or_executes() {
    if std::env::var_os(AS_AGENT).is_some() {
        let code = |program, argument| Command::new(program).arg(argument).output().unwrap().status.code();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    for _ in 0..20 {
                        assert_eq!((code("git", "version"), code("cat", "README.md")), (Some(0), Some(126)));
                    }
                });
            }
        });
        panic!("{}", std::thread::spawn(|| Command::new("tac").arg("README.md").exec()).join().unwrap());
    }
    isolated(|shop| assert_eq!(as_agent(shop).fails_with("refused `tac README.md`").code, 126));
}
