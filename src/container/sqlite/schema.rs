//! Finds which table each page belongs to, and what that table's columns are called.

use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::Regex;
use rustc_hash::FxHashMap;

use super::page::{self, Page, Value};
use super::pages::Pages;

/// How much of a schema is read. Tables beyond it are still scanned, but without the names of their columns.
const MAX_SCHEMA: u64 = 16 << 20;

pub(super) struct Table {
    pub name: Vec<u8>,
    /// The names of the columns, in the order in which a row stores them.
    pub columns: Vec<Vec<u8>>,
}

#[derive(Default)]
pub(super) struct Schema {
    tables: Vec<Table>,
    /// For each page that has been reached, its table's index. The pages of the schema itself have none.
    owners: FxHashMap<u32, Option<usize>>,
}

impl Schema {
    pub fn read(pages: &Pages) -> Self {
        let (mut schema, mut found, mut room) = (Self::default(), Vec::new(), MAX_SCHEMA);
        schema.claim(pages, 1, None, |page| {
            for cell in page.cells() {
                let Some(left) = room.checked_sub(cell.size) else { continue };
                room = left;
                let payload = pages.payload(&cell, u64::MAX);
                if let Some([Value::Text(kind), Value::Text(name), _, Value::Other(root), Value::Text(sql)]) =
                    page::record(&payload.bytes).as_deref()
                    && *pages.encoding.decoded(kind) == *b"table"
                {
                    let name = pages.encoding.decoded(name).into_owned();
                    let table = Table { name, columns: columns(&pages.encoding.decoded(sql)) };
                    found.push((page::number(root, 0, root.len()).unwrap_or(0), table));
                }
            }
        });
        for (root, table) in found {
            schema.claim(pages, root, Some(schema.tables.len()), |_| {});
            schema.tables.push(table);
        }
        schema
    }

    /// Gives `owner` the page `root` and the pages below it, and calls `visit` with each.
    fn claim(&mut self, pages: &Pages, root: u32, owner: Option<usize>, mut visit: impl FnMut(&Page)) {
        let mut waiting = vec![root];
        while let Some(number) = waiting.pop() {
            if !self.owners.contains_key(&number)
                && let Some(bytes) = pages.latest(number)
                && let Some(page) = Page::parse(&bytes, number, pages.usable)
            {
                self.owners.insert(number, owner);
                waiting.extend(page.children());
                visit(&page);
            }
        }
    }

    pub fn table_of(&self, page_number: u32) -> Option<&Table> {
        self.tables.get((*self.owners.get(&page_number)?)?)
    }
}

/// The stored columns of a `CREATE TABLE` statement.
fn columns(sql: &[u8]) -> Vec<Vec<u8>> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s-u)--[^\n]*|/\*.*?\*/|(?:"[^"]*")+|(?:'[^']*')+|`[^`]*`|\[[^\]]*\]|[\w$\x80-\xff]+|[(),]"#)
            .expect("the pattern is tested")
    });
    let tokens = TOKEN.find_iter(sql).map(|token| token.as_bytes());
    // Each definition, as its words.
    let (mut definitions, mut depth, mut keyed) = (vec![Vec::new()], 0, false);
    for token in tokens.filter(|token| !token.starts_with(b"--") && !token.starts_with(b"/*")) {
        match token {
            b"(" => depth += 1,
            b")" => depth -= 1,
            b"," if depth == 1 => definitions.push(Vec::new()),
            b"," => {}
            _ if depth == 0 => keyed |= token.eq_ignore_ascii_case(b"without"),
            _ => definitions.last_mut().into_iter().for_each(|words| words.push(token)),
        }
    }
    let place = |words: &[&[u8]], word: &str| words.iter().position(|it| it.eq_ignore_ascii_case(word.as_bytes()));
    let unquoted = |word: &[u8]| word.trim_with(|letter| "\"'`[]".contains(letter)).to_vec();
    let (mut names, mut key) = (Vec::new(), Vec::new());
    for words in definitions.iter().filter(|words| !words.is_empty()) {
        let primary = place(words, "primary");
        if ["constraint", "primary", "unique", "check", "foreign"].iter().any(|word| place(words, word) == Some(0)) {
            key.extend(primary.into_iter().flat_map(|at| words.iter().skip(at + 2)).map(|word| unquoted(word)));
        } else if place(words, "as").is_none() || place(words, "stored").is_some() || place(words, "cast").is_some() {
            names.push(unquoted(words[0]));
            key.extend(primary.map(|_| unquoted(words[0])));
        }
    }
    if keyed {
        // A table `WITHOUT ROWID` stores the columns of its key first.
        names.sort_by_cached_key(|name| key.iter().position(|it| it.eq_ignore_ascii_case(name)).unwrap_or(usize::MAX));
    }
    names
}

#[test]
fn columns_are_named_in_the_order_in_which_they_are_stored() {
    let names = |sql: &str| columns(sql.as_bytes()).join(&b' ').to_str_lossy().into_owned();
    assert_eq!(
        names("CREATE TABLE \"a(b\" (id INT, -- one, two\n [pass word] DECIMAL(1, 2) DEFAULT ',', `c`)"),
        "id pass word c"
    );
    assert_eq!(names("CREATE TABLE t (a, b AS (a + 1), c AS (a) STORED, d, UNIQUE (a, d))"), "a c d");
    assert_eq!(names("CREATE TABLE t (a, b, c, PRIMARY KEY (c, b DESC)) WITHOUT ROWID, STRICT"), "c b a");
    assert_eq!(names("CREATE TABLE t (a, b TEXT PRIMARY KEY) without rowid"), "b a");
}
