//! Where there are twins, other tools can read the shadow, real ids resolve, and versions are right.

use crate::common::Shop;
use crate::story::mounted;

const SECOND: &str =
    "echo more >> app.yml && git commit -qam Second && git tag -am One v1.0 && git commit -q --allow-empty -m Third";

/// Returns a script that adds `count` commits, of which the first runs the fast-import command `first`.
fn commits(count: usize, first: &str) -> String {
    format!(
        "for n in $(seq {count}); do
            printf 'commit refs/heads/main\\ncommitter T <t@example.com> %d +0000\\ndata 1\\nx\\n' $((2000000000 + n))
            [ $n != 1 ] || printf 'from refs/heads/main^0\\n{first}'
            printf 'M 644 inline count\\ndata 4\\n%04d\\n' $n
        done | git fast-import --quiet && git reset -q --hard"
    )
}

/// Walks the history with libgit2, dulwich and a clone, reading every tree, and returns how many commits each found.
fn counted_by_tools(shop: &Shop) -> String {
    let python = "import dulwich.repo, pygit2
r = pygit2.Repository('.')
assert not [path for path, state in r.status().items() if state != pygit2.GIT_STATUS_IGNORED]
print(len([[entry.id for entry in commit.tree] for commit in r.walk(r.head.target)]))
d = dulwich.repo.Repo('.')
print(len([d[entry.commit.tree].check() for entry in d.get_walker()]))";
    let clone = "rm -rf ../copy; git clone -q . ../copy && git -C ../copy rev-list --count HEAD";
    shop.inside(&format!("/usr/bin/python3 -c \"{python}\"; {clone}")).ok()
}

#[test]
fn libgit2_dulwich_and_clone_read_the_whole_history() {
    mounted(SECOND, |shop| {
        shop.inside("echo a >> app.yml && git commit -qam Agent").ok();
        shop.await_same_head();
        assert_eq!(counted_by_tools(shop), "4\n4\n4\n");
        // This is what `claude --worktree` does.
        shop.inside("git worktree add -q -b side .claude/worktrees/side HEAD && git -C .claude/worktrees/side log -p")
            .ok();
        assert_eq!(shop.inside("git log --all --topo-order --format=%s").ok(), "Agent\nThird\nSecond\nOpen the shop\n");
    });
}

#[test]
fn jgit_reads_the_history() {
    mounted(&commits(50, ""), |shop| {
        let source = "class Count { public static void main(String[] args) throws Exception {
            var git = org.eclipse.jgit.api.Git.open(new java.io.File(\".\"));
            int count = 0;
            for (var commit : git.log().call()) count += git.getRepository().open(commit.getTree()).getType() / 2;
            System.out.println(count + \" \" + git.status().call().isClean());
        } }";
        std::fs::write(shop.dir.join("Count.java"), source).unwrap();
        let jars = ["org.eclipse.jgit", "slf4j-api", "JavaEWAH"].map(|name| format!("/usr/share/java/{name}.jar"));
        assert_eq!(shop.inside(&format!("java -cp {} ../Count.java", jars.join(":"))).ok(), "51 true\n");
    });
}

#[test]
fn a_real_id_resolves_short_or_full() {
    mounted(SECOND, |shop| {
        for script in
            ["git log --format='%an %at %s %d'", "git blame -s README.md | cut -d' ' -f2-", "git describe --abbrev=0"]
        {
            assert_eq!(shop.inside(script).ok(), shop.outside(script).ok());
        }
        for id in shop.outside("git rev-parse --short HEAD~; git rev-parse HEAD~").ok().lines() {
            assert_eq!(shop.inside(&format!("git show --format=%s --name-only {id}")).ok(), "Second\n\napp.yml\n");
            assert_eq!(shop.inside(&format!("git grep -l rotate {id}")).ok(), format!("{id}:app.yml\n"));
        }
        let real = shop.outside("git rev-parse HEAD~").ok();
        shop.inside(&format!("git switch -qc from {} && git commit -q --allow-empty -m On", real.trim())).ok();
        shop.await_outside("git rev-parse from~", real.trim());
        shop.await_same_head();
        assert_eq!(counted_by_tools(shop), "3\n3\n3\n");
    });
}

#[test]
fn the_agents_commit_keeps_its_id_in_the_view() {
    mounted("", |shop| {
        let id = shop.inside("echo a >> app.yml && git commit -qam Agent && git rev-parse HEAD").ok();
        shop.remount();
        assert_eq!(shop.inside("git rev-parse HEAD").ok(), id);
    });
}

#[test]
fn commits_that_differ_only_in_a_hidden_file_stay_apart() {
    let prepare = "export GIT_AUTHOR_DATE='@9 +0000' GIT_COMMITTER_DATE='@9 +0000'
        for name in one two; do git switch -qc $name main && echo $name > conf/prod/key && git commit -qam Same; done";
    mounted(prepare, |shop| {
        shop.inside("for name in one two; do git branch on-$name $(git commit-tree -m On -p $name $name^{tree}); done")
            .ok();
        shop.await_outside("git show on-one:conf/prod/key on-two:conf/prod/key", "one\ntwo");
    });
}

#[test]
fn older_history_arrives_without_changing_an_id() {
    mounted(&commits(400, ""), |shop| {
        let head = shop.inside("git rev-parse HEAD").ok();
        shop.await_inside("git rev-list --count HEAD", "401");
        assert_eq!(shop.inside("git rev-parse HEAD").ok(), head);
        assert!(counted_by_tools(shop).lines().all(|count| count.parse::<usize>().unwrap() >= 200));
    });
}

#[test]
fn older_history_with_nothing_to_mask_is_joined_on() {
    let clean = "rm -rf .git && git init -q && git add README.md && git commit -qm First";
    let secret = "git add -A && GIT_COMMITTER_DATE='@2000001000 +0000' git commit -qm Secret";
    mounted(&format!("{clean} && {} && {secret}", commits(300, "")), |shop| {
        shop.await_inside("git rev-list --count HEAD", "302");
        shop.assert_all_is_well();
    });
}

#[test]
fn a_twin_that_turns_up_deep_in_the_history_leaves_it_readable() {
    mounted(&commits(300, "D .env\\nD app.yml\\nD conf\\n"), |shop| {
        shop.await_inside("git rev-list --count HEAD", "301");
        shop.await_inside(&format!("git rev-parse -q --verify refs/replace/{} | wc -l", shop.real_head().trim()), "1");
        shop.await_same_head();
        assert_eq!(counted_by_tools(shop), "301\n301\n301\n");
    });
}

#[test]
fn the_version_is_right_from_the_first_moment() {
    mounted(&format!("git tag -am One v1.0 && {}", commits(2300, "")), |shop| {
        let version = "git describe | sed 's/-g.*//'
            /usr/bin/python3 -c 'import setuptools_scm as s; print(s.get_version(local_scheme=\"no-local-version\"))'";
        assert_eq!(shop.inside(version).ok(), "v1.0-2300\n1.1.dev2300\n");
    });
}
