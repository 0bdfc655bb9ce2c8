//! The dotenv lexer and `env_files = "keys"`.

use super::*;
use crate::detect::{dotenv, is_env_file};

fn keys_view(text: &[u8]) -> Vec<u8> {
    let mut scanner = engine().env_scanner(Path::new(".env"));
    scanner.feed(text);
    let mut view = text.to_vec();
    apply(&scanner.finish(), &mut view);
    view
}

#[test]
fn entries_are_read_as_dotenv_libraries_read_them() {
    let text = "\u{feff}A=1\r\n# note\n\n export B = 'x # y' # z\nC=\"l1\nl2\\n\\\"\"\nD=a#b #c\rE: 5\nF=\nnonsense\n";
    let items = dotenv::parse(text.as_bytes());
    let entries: Vec<_> =
        items.iter().filter_map(|item| Some((item.key.as_deref()?, item.value.as_ref()?.expose()))).collect();
    let expected = [("A", "1"), ("B", "x # y"), ("C", "l1\nl2\n\""), ("D", "a#b"), ("E", "5"), ("F", "")];
    assert_eq!(entries, expected.map(|(key, value)| (key, value.as_bytes())));
    assert_eq!(items.iter().map(|item| &text[item.range.clone()]).collect::<String>(), text);
}

#[test]
fn names_and_harmless_values_stay() {
    let text = "PORT=3000\nDEBUG=false\nNODE_ENV=\"development\"\nexport API_URL=https://api.acme.io/v1\n\
                AWS_REGION=eu-west-1\nEMPTY=\nCOPY=${PORT}\n\nTOKEN_TTL=3600\n";
    assert_eq!(keys_view(text.as_bytes()), text.as_bytes());
    let url = String::from_utf8(keys_view(b"DATABASE_URL=postgres://app:hunter22@db:5432/shop\n")).unwrap();
    assert!(url.starts_with("DATABASE_URL=postgres://app:XX8") && url.ends_with("@db:5432/shop\n"), "{url}");
}

#[test]
fn no_spelling_lets_a_value_through() {
    let spellings = [
        "A=§",
        "ADMIN_PIN=§",
        "A='§'",
        "A=\"x\n§\"",
        "A=`x\n§`",
        "A=\"x\nHOST=§\"",
        "A=\"open\nHOST=§",
        "A=x\\\nHOST=§",
        "# A=§",
        "PORT=1 # §",
        "PORT=1#§",
        "PORT=\"1\"§",
        "§",
        "§:x",
        "=§",
        "'A'=§",
        "A[0]=§",
        "A: §",
        "A=x\r§",
        "A='x\\'\nB=§",
        "PASSWORD=${B:-§}",
        "URL=https://a.io/?k=§",
        "URL=https://§@a.io",
        "WEBHOOK_URL=https://a.io/§",
        "A=-----BEGIN X-----\nHOST=§\n-----END X-----",
    ];
    for (spelling, value) in spellings.iter().flat_map(|spelling| ["swordfish", "4821"].map(|value| (spelling, value)))
    {
        let text = spelling.replace('§', value);
        let view = String::from_utf8(keys_view(text.as_bytes())).unwrap();
        assert!(!view.contains(value), "{view:?}");
        let wide = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        assert!(
            !bstr::ByteSlice::contains_str(&keys_view(&wide(&format!("\u{feff}{text}")))[..], wide(value)),
            "{text:?}"
        );
    }
}

#[test]
fn a_huge_env_file_is_masked_whole() {
    assert!(keys_view("PORT=1\n".repeat(200_000).as_bytes()).starts_with(b"REDACTED"));
}

#[test]
fn only_env_files_have_keys() {
    assert!(
        [".env", "a/.env.local", "prod.env", ".envrc", ".dev.vars"].iter().all(|path| is_env_file(Path::new(path)))
    );
    assert!(![".netrc", ".bash_history", ".pgpass"].iter().any(|path| is_env_file(Path::new(path))));
}
