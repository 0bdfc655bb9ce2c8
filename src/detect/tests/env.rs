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

fn shown(name: &str, value: &str) -> String {
    let shown = String::from_utf8(engine().env_placeholder(name, value.as_bytes())).unwrap();
    assert_eq!(shown.len(), value.len());
    shown
}

fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u8(..)).collect()
}

#[test]
fn what_apps_need_to_start_stays() {
    let text = r#"ALGORITHM=HS256
JWT_SIGNING_ALGORITHM=RS256
ACCESS_TOKEN_EXPIRE_MINUTES=11520
JWT_EXPIRES_IN=7d
ALLOWED_HOSTS=localhost,127.0.0.1,.shop.example,*
BACKEND_CORS_ORIGINS="http://localhost,http://localhost:5173,https://shop.example"
CORS_ORIGINS=["http://localhost:3000", "https://shop.example"]
KAFKA_BROKERS=kafka-1:9092,kafka-2:9092
DJANGO_SETTINGS_MODULE=config.settings.local
DB_ENGINE=django.db.backends.postgresql
FLASK_APP=shop:create_app
RUST_LOG=shop=debug,tower_http=info
FIRST_SUPERUSER=admin@example.com
POOL=25
DATABASE_URL=postgresql+psycopg://app:${DB_PASSWORD}@${DB_HOST}:5432/app?sslmode=require
SQLITE_URL=sqlite:///var/lib/shop.db
"#;
    assert_eq!(String::from_utf8(keys_view(text.as_bytes())).unwrap(), text);
}

#[test]
fn a_wider_list_of_settings_lets_no_login_through() {
    for entry in [
        "PROXY_HOST=me:§",
        "PROXY_HOST=me:§@proxy",
        "HOSTS=a,https://me:§@b",
        "ORIGINS=[\"https://a.io/?k=§\"]",
        "DB_URL=mysql://me:x/§@db/shop",
        "DB_URL=mysql://me:x@§:y@db/shop",
        "DB_URL=mysql://db/shop?password=§",
        "DB_URL=jdbc:sqlserver://db;password=§",
        "DB_CONNECTION=Server=db;Password=§",
        "API_URL=https://a.io/#§",
        "API_URL=https://a.io?§",
        "API_URL=https://§:@a.io",
        "NOTIFY=https://a.io/§",
        "WEBHOOK=https://§.a.io",
        "PASSWORD=§@example.com",
        "SECRET_SIZE=§-§",
    ] {
        let view = String::from_utf8(keys_view(entry.replace('§', "swordfish").as_bytes())).unwrap();
        assert!(!view.contains("swordfish"), "{view}");
    }
}

#[test]
fn a_masked_value_keeps_its_shape() {
    use base64::Engine as _;
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, BASE64_URL_SAFE_NO_PAD};
    let fits = |name: &str, value: &str, form: &str| {
        let shown = shown(name, value);
        assert!(shown != value && regex::Regex::new(&format!("^{form}$")).unwrap().is_match(&shown), "{shown}");
        // The agent's copy of the file is scanned like any other, and must stay as the agent first saw it.
        assert_eq!(engine().scan(Path::new(".env"), format!("{name}={shown}\n").as_bytes()), [], "{shown}");
        shown
    };
    fits("ADMIN", "ann@shop.io", r"\w+@x\.xx");
    fits("SUPPORT_EMAIL", "ann.smith@shop.example", r"\w+@example\.com");
    fits("ACCOUNT", "48213", "10000");
    fits("PHONE", "+15550123456", r"\+10{10}");
    fits("WEBHOOK_URL", "https://hooks.shop.io:8443/in/orders?key=tulip", r"https://\w+\.xx:8443/\w+/\w+\?key=\w+");
    for seed in 0..200 {
        let (bytes, hex) = (random_bytes(seed, 32), hex::encode(random_bytes(seed, 16)));
        fits("SECRET_KEY", &hex, "facade00[0-9a-f]{24}");
        fits("SIGNER_KEY", &format!("0x{}", hex::encode_upper(&bytes)), "0xFACADE00[0-9A-F]{56}");
        let uuid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
        fits("TENANT", &uuid, "facade00-[0-9a-f]{4}-4[0-9a-f]{3}-8[0-9a-f]{3}-[0-9a-f]{12}");
        fits("SENTRY_DSN", &format!("https://{hex}@errors.shop.io/42"), r"https://facade00\w+@errors\.shop\.io/42");
        for (coding, len) in [(BASE64_STANDARD, 16), (BASE64_URL_SAFE, 32), (BASE64_URL_SAFE_NO_PAD, 32)] {
            let shown = fits("FERNET_KEY", &coding.encode(&bytes[..len]), "REDACTED.*");
            assert_eq!(coding.decode(shown).unwrap().len(), len);
        }
        fits("APP_KEY", &format!("base64:{}", BASE64_STANDARD.encode(&bytes)), r"base64:REDACTED\w{35}=");

        let claims = format!(r#"{{"role":"{}"}}"#, &hex[..seed as usize % 32]);
        let parts = [br#"{"alg":"HS256"}"#, claims.as_bytes(), &bytes].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it));
        let shown = fits("SERVICE_KEY", &parts.join("."), r"eyJ[\w-]+\.[\w-]+\.REDACTED\w+");
        let decoded: Vec<_> = shown.split('.').map(|part| BASE64_URL_SAFE_NO_PAD.decode(part).unwrap()).collect();
        assert!(serde_json::from_slice::<serde_json::Value>(&decoded[1]).unwrap().get("role").is_none());
    }
}

#[test]
fn a_token_keeps_its_prefix_and_separators_and_is_the_same_in_each_spelling() {
    let letters = |seed, len| {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..len).map(|_| rng.alphanumeric()).collect::<String>()
    };
    let slack = ["xoxb", "2481357902", "4815162342108", &letters(1, 24)].join("-");
    assert!(regex::Regex::new(r"^xoxb-\d{10}-\d{13}-REDACTED\w+$").unwrap().is_match(&shown("BOT", &slack)));
    assert!(!shown("BOT", &slack).contains("2481357902"));
    let stripe = ["sk", "live", &letters(2, 32)].join("_");
    assert_eq!(shown("STRIPE_KEY", &stripe).as_bytes(), engine().mask(stripe.as_bytes()));
    for value in [&slack, &stripe, "Summer2026!", "postgres://app:hunter22@db/shop"] {
        let view = keys_view(format!("A=b\nexport DB_URL = \"{value}\" # note\n").as_bytes());
        assert!(String::from_utf8(view).unwrap().contains(&shown("DB_URL", value)), "{value}");
    }
}

#[test]
fn a_weak_value_does_not_show_in_its_placeholder() {
    for (name, one, other) in
        [("PASSWORD", "tulip.4821", "48-21tulip"), ("PIN", "4821", "7303"), ("ADMIN", "a@shop.io", "ann@b.org")]
    {
        assert_eq!(shown(name, one), shown(name, other));
    }
}
